simulated_driver = shared_library('cuda', 'driver.cpp', dependencies: cuda_headers, soversion: '1')
shared_library('nvidia-ml', 'management.cpp', dependencies: cuda_headers, soversion: '1')

simulated_plugin = shared_module(
  'teletensor-cuda-kernels',
  cuda_kernel_sources,
  'dnn.cpp',
  'libraries.cpp',
  'nccl.cpp',
  'runtime.cpp',
  cpp_args: [
    '-DTELETENSOR_GRID="tests/cuda/simulator/grid.h"',
    '-fno-strict-aliasing',
    # A GPU faults on a misaligned load, and this processor may not.
    '-fsanitize=alignment',
    get_option('b_sanitize').contains('undefined') ? [] : '-fsanitize-undefined-trap-on-error',
  ],
  link_whole: cuda_host_code,
  link_with: simulated_driver,
  # NVIDIA's own libraries may be in the process too, for PyTorch.
  link_args: ['-Wl,-Bsymbolic', get_option('b_lundef') ? '-Wl,--no-undefined' : []],
  dependencies: [cuda_headers, collective],
  override_options: {'optimization': '1'},
)

if have_torch
  shared_module(
    'teletensor-libtorch',
    'recording_backend.cpp',
    link_with: allowlist,
    dependencies: host_backend,
  )
endif
