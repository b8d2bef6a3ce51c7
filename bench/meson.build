executable('tls-limit', 'tls_limit.cpp', dependencies: [openssl, root])

executable(
  'sharding-bench',
  'sharding.cpp',
  cpp_args: '-DTELETENSOR_CPU=' + have_cpu.to_string('1', '0'),
  dependencies: [teletensor, json, have_cpu ? highway : []],
)

if have_torch and have_cpu
  executable('cpu-bench', 'cpu.cpp', dependencies: [teletensor, torch, json])
endif

if have_wgpu
  executable('wgpu-bench', 'wgpu.cpp', dependencies: [teletensor, wgpu_runtime, json])
endif
