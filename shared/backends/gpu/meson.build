# This folder builds nothing by itself. Each vendor's compiles these files with its own tools.

have_gpu_plugins = host_machine.system() == 'linux' and (have_server or not in_wheel)

gpu_host_sources = files(
  'backend.cpp',
  'libraries/attention.cpp',
  'libraries/fft.cpp',
  'libraries/matmul.cpp',
  'libraries/nccl.cpp',
  'native_gpu.cpp',
  'plan/matrices.cpp',
  'run.cpp',
  'runtime/arena.cpp',
  'runtime/block_cache.cpp',
  'runtime/gpu.cpp',
  'runtime/graph.cpp',
  'runtime/handles.cpp',
  'runtime/launch_order.cpp',
  'runtime/pool.cpp',
  'runtime/staging.cpp',
  'runtime/status.cpp',
)

gpu_kernel_sources = files(
  'kernels/shared_kernels.cpp',
  'kernels/copying.cpp',
  'kernels/elementwise.cpp',
  'kernels/packed.cpp',
  'kernels/reductions.cpp',
  'kernels/resampling.cpp',
  'kernels/rows.cpp',
  'kernels/sorting.cpp',
)
# The simulator has its own.
gpu_sort_source = files('kernels/radix_sort.cu')

# The folders expand to relative paths, so that ccache serves a second clone too.
gpu_kernel_flags = ['-std=c++20', '-O2', '-DNDEBUG', '-I@SOURCE_ROOT@', '-I@SOURCE_ROOT@/shared/include']
gpu_host_flags = [
  '-fPIC', '-fvisibility=hidden', '-fvisibility-inlines-hidden',
  '-Wall', '-Wextra', '-Wno-missing-field-initializers',
]

# For the small plugin that finds a vendor's GPUs, and loads the kernels from beside itself.
gpu_plugin_settings = {
  'dependencies': core,
  'build_rpath': '$ORIGIN',
  'install': true,
  'install_dir': plugin_dir,
  'install_rpath': '$ORIGIN',
}

amd_architectures = []
nvidia_architectures = []
foreach architecture : get_option('gpu_architectures')
  if architecture.startswith('gfx')
    amd_architectures += architecture
  else
    nvidia_architectures += architecture
  endif
endforeach
