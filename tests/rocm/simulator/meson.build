simulated_rocm = declare_dependency(
  compile_args: '-DTELETENSOR_HIP',
  include_directories: include_directories('include', is_system: true),
  dependencies: core,
)

simulated_plugins += shared_module(
  'teletensor-rocm',
  rocm_plugin_sources,
  cpp_args: ['-DTELETENSOR_ROCM_KERNELS=false', '-DTELETENSOR_ROOT=std::getenv("SIMULATED_ROOT")'],
  dependencies: core,
)

simulated_plugins += shared_module(
  'teletensor-rocm-kernels',
  simulator_sources,
  rocm_host_sources,
  'blas.cpp',
  'runtime.cpp',
  cpp_args: simulator_flags + '-DTELETENSOR_AMD_ARCHITECTURES="gfx90a,gfx1100"',
  dependencies: [simulated_rocm, collective],
  kwargs: simulator_settings,
)
