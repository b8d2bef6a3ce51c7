simulated_driver = shared_library('cuda', 'driver.cpp', dependencies: cuda_headers, soversion: '1')
shared_library('nvidia-ml', 'management.cpp', dependencies: cuda_headers, soversion: '1')

simulated_plugins += shared_module(
  'teletensor-cuda-kernels',
  simulator_sources,
  'blas.cpp',
  'dnn.cpp',
  'runtime.cpp',
  cpp_args: simulator_flags,
  link_whole: cuda_host_code,
  link_with: simulated_driver,
  dependencies: [cuda_headers, collective],
  kwargs: simulator_settings,
)

if have_torch
  shared_module(
    'teletensor-libtorch',
    'recording_backend.cpp',
    link_with: allowlist,
    dependencies: host_backend,
  )
endif
