gtest = dependency('gtest_main', required: get_option('tests'), include_type: 'system')
if not gtest.found()
  subdir_done()
endif
gtest = [gtest, dependency('gtest', include_type: 'system')]

# Tests spend their time in the library, and compile much faster unoptimised.
quick = {'optimization': '0'}

on_devices = declare_dependency(
  link_with: static_library(
    'test-devices',
    'cpp/library/devices.cpp',
    'cpp/library/groups.cpp',
    'cpp/library/variants.cpp',
    cpp_args: [
      '-DTELETENSOR_CPU=' + have_cpu.to_string(),
      '-DTELETENSOR_CUDA=' + have_cuda.to_string(),
      '-DTELETENSOR_WGPU=' + have_wgpu.to_string(),
      '-DTELETENSOR_LIBTORCH=' + have_torch.to_string(),
    ],
    dependencies: [teletensor, core, gtest],
    override_options: quick,
  ),
  dependencies: [teletensor, core, gtest],
)

programs = {}
if have_torch
  counting_backend = build_target(
    'teletensor-counting',
    'cpp/conformance/counting_backend.cpp',
    dependencies: host_backend,
    target_type: in_wheel ? 'static_library' : 'shared_library',
  )
  programs += {
    'conformance': executable(
      'conformance-tests',
      'cpp/conformance/conformance_test.cpp',
      'cpp/conformance/creation_cases.cpp',
      'cpp/conformance/draw.cpp',
      'cpp/conformance/elementwise_cases.cpp',
      'cpp/conformance/indexing_cases.cpp',
      'cpp/conformance/interplay_test.cpp',
      'cpp/conformance/neural_cases.cpp',
      'cpp/conformance/packed_cases.cpp',
      'cpp/conformance/reduction_cases.cpp',
      'cpp/conformance/settings_test.cpp',
      'cpp/conformance/window_cases.cpp',
      cpp_pch: '../tools/precompiled/aten_test.h',
      link_with: counting_backend,
      dependencies: [on_devices, torch],
      build_rpath: in_wheel ? '' : plugin_rpath.replace('@', '$ORIGIN/..'),
      override_options: quick,
      install: in_wheel,
      install_dir: program_dir,
      install_rpath: program_rpath + ':$ORIGIN/../../torch/lib',
    ),
  }
endif
if in_wheel
  subdir_done()
endif

programs += {
  'library': executable(
    'library-tests',
    'cpp/library/autodiff_test.cpp',
    'cpp/library/capture_test.cpp',
    'cpp/library/checkpoint_test.cpp',
    'cpp/library/collective_config_test.cpp',
    'cpp/library/collective_failures_test.cpp',
    'cpp/library/collective_test.cpp',
    'cpp/library/distributed_test.cpp',
    'cpp/library/experts_test.cpp',
    'cpp/library/files_test.cpp',
    'cpp/library/nn_test.cpp',
    'cpp/library/packed_test.cpp',
    'cpp/library/programs_test.cpp',
    'cpp/library/quantization_test.cpp',
    'cpp/library/refusals_test.cpp',
    'cpp/library/remote_test.cpp',
    'cpp/library/sharding_test.cpp',
    'cpp/library/store_test.cpp',
    'cpp/library/tensor_test.cpp',
    'cpp/library/threads_test.cpp',
    'cpp/library/transfer_test.cpp',
    'cpp/library/wgpu_test.cpp',
    'cpp/shared/core_signatures_test.cpp',
    'gpu/backend_test.cpp',
    'gpu/mixed_test.cpp',
    have_cpu ? 'cpp/library/packed_targets_test.cpp' : [],
    have_wgpu ? 'cpp/shared/wgpu_runtime_test.cpp' : [],
    cpp_pch: '../tools/precompiled/unit_test.h',
    dependencies: [on_devices, connection, host_backend, have_cpu ? highway : [], have_wgpu ? wgpu_runtime : []],
    build_rpath: plugin_rpath.replace('@', '$ORIGIN/..'),
    override_options: quick,
  ),
}

# Optimised, since it moves a million messages.
programs += {
  'simulation': executable(
    'simulation-tests',
    'cpp/collective/arithmetic_test.cpp',
    'cpp/collective/simulation.cpp',
    'cpp/collective/simulation_test.cpp',
    dependencies: [collective, gtest],
  ),
}

subdir('gpu')
subdir('rocm')
if have_cuda
  subdir('cuda')
endif

subdir('fuzz')

# Tries, from inside a worker's sandbox, what a worker must not be able to do.
executable('sandbox-probe', 'cpp/programs/sandbox_probe.cpp', dependencies: server, override_options: quick)

# A Python test builds this against the installed headers. Here it is only kept under the linters.
static_library('outside-plugin', 'python/cpp/outside_plugin.cpp', dependencies: core, build_by_default: false)

# For the Python tests, which have the independent references for files and models.
executable('probe', 'cpp/programs/probe.cpp', dependencies: [teletensor, root])
executable('experts-probe', 'cpp/programs/experts_probe.cpp', dependencies: teletensor, override_options: quick)
shared_module('slow-lookup', 'cpp/programs/slow_lookup.cpp')

if have_torch
  shared_module('fake-cuda', 'cpp/programs/fake_cuda.cpp', dependencies: torch)
  programs += {
    'protocol': executable(
      'protocol-tests',
      'cpp/client/backlog_test.cpp',
      'cpp/client/handshake_test.cpp',
      'cpp/client/stream_parts_test.cpp',
      'cpp/server/cluster_test.cpp',
      'cpp/server/decoder_test.cpp',
      'cpp/server/host_memory_test.cpp',
      'cpp/server/program_test.cpp',
      'cpp/server/session_test.cpp',
      'cpp/shared/client_hello_test.cpp',
      'cpp/shared/layout_test.cpp',
      'cpp/shared/link_test.cpp',
      'cpp/shared/repeats_test.cpp',
      'cpp/shared/signature_test.cpp',
      'cpp/shared/text_test.cpp',
      'cpp/shared/tls_stream_test.cpp',
      'cpp/test_server.cpp',
      cpp_pch: '../tools/precompiled/unit_test.h',
      dependencies: [connection, server, teletensor, gtest],
      override_options: quick,
    ),
  }
endif

if have_torch
  alias_target('quick-tests', programs['library'], programs['protocol'])
endif

foreach name, program : programs
  test(
    name,
    program,
    depends: [server_program, plugins, gpu_kernels, simulated_plugins],
    env: environment({'PATH': fs.parent(server_program.full_path())}, method: 'prepend'),
    timeout: 900,
  )
endforeach
