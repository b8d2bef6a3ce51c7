host_backend = declare_dependency(
  link_with: static_library(
    'host',
    'host/host_backend.cpp',
    'host/launch.cpp',
    # The kernels never read errno, and setting it would keep sqrt and its kin from being inlined.
    cpp_args: '-fno-math-errno',
    dependencies: core,
  ),
  dependencies: core,
)

# Each folder adds its plugin, if it can be built.
plugins = []
subdir('cpu')
subdir('cuda')
subdir('libtorch')

capture_backend = declare_dependency(
  link_with: static_library(
    'capture',
    'capture/capture_backend.cpp',
    'capture/program.cpp',
    dependencies: core,
  ),
  dependencies: core,
)
