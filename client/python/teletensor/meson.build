# These need no header of Python's, so a wheel for several Pythons compiles them once.
device_library = static_library(
  'device',
  '../device/attention.cpp',
  '../device/autocast.cpp',
  '../device/capturing.cpp',
  '../device/collective_call.cpp',
  '../device/composites.cpp',
  '../device/copy.cpp',
  '../device/devices.cpp',
  '../device/encoded_call.cpp',
  '../device/event.cpp',
  '../device/exiting.cpp',
  '../device/forward.cpp',
  '../device/generator.cpp',
  '../device/known_values.cpp',
  '../device/local_backward.cpp',
  '../device/local_ops.cpp',
  '../device/memory_events.cpp',
  '../device/normalization.cpp',
  '../device/op.cpp',
  '../device/op_traits.cpp',
  '../device/pinned.cpp',
  '../device/profiling.cpp',
  '../device/registered_kernels.cpp',
  '../device/rnn.cpp',
  '../device/rollback.cpp',
  '../device/runtime.cpp',
  '../device/shape_corrections.cpp',
  '../device/shape_rules.cpp',
  '../device/shapes.cpp',
  '../device/sparse.cpp',
  '../device/storage_slots.cpp',
  '../device/storages.cpp',
  '../device/work.cpp',
  cpp_pch: '../../../tools/precompiled/aten.h',
  dependencies: [connection, torch_kernels],
)

# Meson's own search would give meson-python's Python, whichever it is asked for.
bindings_python = run_command(
  get_option('bindings_python') != '' ? get_option('bindings_python') : python,
  '-c', 'import sysconfig as s; print(s.get_path("include"), s.get_config_var("EXT_SUFFIX")[1:], sep="\\n")',
  check: true,
).stdout().splitlines()
python_package += shared_module(
  '_C',
  '../device/compiled.cpp',
  '../device/file_guard.cpp',
  '../device/graph.cpp',
  '../device/later.cpp',
  '../device/module.cpp',
  '../device/monitoring.cpp',
  '../device/optimizer_watch.cpp',
  '../device/process_group.cpp',
  '../device/program.cpp',
  '../device/store.cpp',
  cpp_pch: '../../../tools/precompiled/bindings.h',
  cpp_args: '-isystem' + bindings_python[0],
  name_prefix: '',
  name_suffix: bindings_python[1],
  link_whole: device_library,
  link_args: '-ltorch_python',
  dependencies: [connection, torch_kernels],
  install: true,
  install_dir: python.get_install_dir() / 'teletensor' / (in_wheel ? torch_folder : ''),
  install_rpath: in_wheel ? origin / '../../torch/lib' : torch_libdir,
  install_tag: 'torch',
)

# The copies make the build folder's package importable as it is.
foreach source : [
  '__init__.py',
  '_C.pyi',
  '_backward.py',
  '_build.pyi',
  '_choosers.py',
  '_connect.py',
  '_custom_ops.py',
  '_distributed.py',
  '_exiting.py',
  '_explain.py',
  '_graphs.py',
  '_imports.py',
  '_loading.py',
  '_local_server.py',
  '_memory_history.py',
  '_notices.py',
  '_printing.py',
  '_profiling.py',
  '_programs.py',
  '_quirks.py',
  '_reading.py',
  '_rollback.py',
  '_run.py',
  '_saving.py',
  '_uploads.py',
  'errors.py',
  'py.typed',
  'remote.py',
]
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor')
endforeach
subdir('_compiling')
subdir('_cuda')
subdir('_layouts')
subdir('_pacing')
subdir('_startup')
subdir('_store')

configure_file(
  input: '_build.py.in',
  output: '_build.py',
  configuration: {'VERSION': meson.project_version(), 'TORCH_VERSION': torch_version},
  install_dir: python.get_install_dir() / 'teletensor',
)
