subdir('simulator')

foreach lanes, target : {'64': '__GFX9__', '32': '__GFX11__'}
  programs += {
    'team-' + lanes: executable(
      'team-@0@-tests'.format(lanes),
      'team_test.cpp',
      cpp_args: ['-DSIMULATED_LANES=' + lanes, '-D' + target, '-Wno-unknown-pragmas'],
      dependencies: [simulated_rocm, gtest],
      override_options: quick,
    ),
  }
endforeach

if have_rocm
  executable(
    'compile-probe',
    'compile_probe.cpp',
    dependencies: [server, rocm_headers, cpp.find_library('hiprtc', dirs: rocm_folders, required: false)],
    link_args: rocm_links[0],  # HIP itself, which before version 6 has hipRTC in it.
    build_rpath: '$ORIGIN/../../shared/backends/rocm',
    build_by_default: false,
  )
endif
