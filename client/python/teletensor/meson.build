python_package += python.extension_module(
  '_C',
  '../device/attention.cpp',
  '../device/autocast.cpp',
  '../device/capturing.cpp',
  '../device/collective_call.cpp',
  '../device/compiled.cpp',
  '../device/composites.cpp',
  '../device/copy.cpp',
  '../device/devices.cpp',
  '../device/encoded_call.cpp',
  '../device/event.cpp',
  '../device/exiting.cpp',
  '../device/file_guard.cpp',
  '../device/forward.cpp',
  '../device/generator.cpp',
  '../device/graph.cpp',
  '../device/known_values.cpp',
  '../device/later.cpp',
  '../device/local_backward.cpp',
  '../device/local_ops.cpp',
  '../device/module.cpp',
  '../device/normalization.cpp',
  '../device/op.cpp',
  '../device/op_traits.cpp',
  '../device/optimizer_watch.cpp',
  '../device/pinned.cpp',
  '../device/process_group.cpp',
  '../device/program.cpp',
  '../device/rnn.cpp',
  '../device/rollback.cpp',
  '../device/runtime.cpp',
  '../device/shape_corrections.cpp',
  '../device/shape_rules.cpp',
  '../device/shapes.cpp',
  '../device/storage_slots.cpp',
  '../device/storages.cpp',
  '../device/store.cpp',
  '../device/work.cpp',
  cpp_pch: '../../../tools/precompiled/aten.h',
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
  '_backward.py',
  '_build.pyi',
  '_choosers.py',
  '_connect.py',
  '_distributed.py',
  '_exiting.py',
  '_explain.py',
  '_graphs.py',
  '_imports.py',
  '_loading.py',
  '_local_server.py',
  '_notices.py',
  '_printing.py',
  '_programs.py',
  '_quirks.py',
  '_reading.py',
  '_rollback.py',
  '_run.py',
  '_saving.py',
  'errors.py',
  'py.typed',
  'remote.py',
]
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor')
endforeach
subdir('_compiling')
subdir('_cuda')
subdir('_pacing')
subdir('_startup')
subdir('_store')

configure_file(
  input: '_build.py.in',
  output: '_build.py',
  configuration: {'VERSION': meson.project_version(), 'TORCH_VERSION': torch_version},
  install_dir: python.get_install_dir() / 'teletensor',
)
