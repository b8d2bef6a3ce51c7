# What each vendor's simulated plugin is made of, beside its own files.
simulator_sources = gpu_kernel_sources + files(
  'simulator/fft.cpp',
  'simulator/nccl.cpp',
  'simulator/runtime.cpp',
  'simulator/sort.cpp',
)
simulator_flags = [
  '-DTELETENSOR_GRID="tests/gpu/simulator/grid.h"',
  '-fno-strict-aliasing',
  # A GPU faults on a misaligned load, and this processor may not.
  '-fsanitize=alignment',
  get_option('b_sanitize').contains('undefined') ? [] : '-fsanitize-undefined-trap-on-error',
]
simulator_settings = {
  # The vendor's own libraries may be in the process too, for PyTorch.
  'link_args': ['-Wl,-Bsymbolic', get_option('b_lundef') ? '-Wl,--no-undefined' : []],
  'override_options': {'optimization': '1'},
}
simulated_plugins = []
