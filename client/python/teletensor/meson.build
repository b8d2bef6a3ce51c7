python_extension = python.extension_module(
  '_C',
  '../device/attention.cpp',
  '../device/autocast.cpp',
  '../device/composites.cpp',
  '../device/copy.cpp',
  '../device/devices.cpp',
  '../device/encoded_call.cpp',
  '../device/event.cpp',
  '../device/forward.cpp',
  '../device/generator.cpp',
  '../device/known_values.cpp',
  '../device/local_backward.cpp',
  '../device/local_ops.cpp',
  '../device/module.cpp',
  '../device/normalization.cpp',
  '../device/op.cpp',
  '../device/pinned.cpp',
  '../device/process_group.cpp',
  '../device/rnn.cpp',
  '../device/runtime.cpp',
  '../device/shape_rules.cpp',
  '../device/shapes.cpp',
  '../device/work.cpp',
  link_args: '-ltorch_python',
  dependencies: [connection, torch_kernels],
  install: true,
  install_rpath: in_wheel ? '$ORIGIN/../torch/lib' : torch_libdir,
  subdir: 'teletensor',
)

# The copies make the build folder's package importable as it is.
foreach source : [
  '__init__.py',
  '_C.pyi',
  '_build.pyi',
  '_compiling.py',
  '_connect.py',
  '_distributed.py',
  '_explain.py',
  '_loading.py',
  '_local_backward.py',
  '_local_server.py',
  '_notices.py',
  '_printing.py',
  '_reading.py',
  '_run.py',
  'errors.py',
  'py.typed',
  'remote.py',
]
  fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor')
endforeach
subdir('_cuda')

configure_file(
  input: '_build.py.in',
  output: '_build.py',
  configuration: {'VERSION': meson.project_version(), 'TORCH_VERSION': torch_version},
  install_dir: python.get_install_dir() / 'teletensor',
)
