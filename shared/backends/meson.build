host_library = static_library(
  'host',
  'host/host_backend.cpp',
  'host/launch.cpp',
  # The kernels never read errno, and setting it would keep sqrt and its kin from being inlined.
  cpp_args: '-fno-math-errno',
  dependencies: core,
)
host_backend = declare_dependency(link_with: host_library, dependencies: core)

# Each folder adds its plugin, if it can be built. What is of no use without a GPU, and slow to
# build, it adds to gpu_kernels. In the run path that finds them in the build folder, @ stands for
# the way up to its root.
plugins = []
gpu_kernels = []
plugin_rpath = ''
subdir('gpu')
foreach backend_name : ['cpu'] + gpu_kinds + named_kinds + ['libtorch']
  subdir(backend_name)
  plugin_rpath += (plugin_rpath == '' ? '' : ':') + '@/shared/backends' / backend_name
endforeach

capture_backend = declare_dependency(
  link_with: static_library(
    'capture',
    'capture/capture_backend.cpp',
    'capture/program.cpp',
    dependencies: core,
  ),
  dependencies: core,
)
