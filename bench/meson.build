executable('tls-limit', 'tls_limit.cpp', dependencies: [openssl, root])

executable('sharding-bench', 'sharding.cpp', dependencies: [teletensor, json])

if have_torch and have_cpu
  executable('cpu-bench', 'cpu.cpp', dependencies: [teletensor, torch, json])
endif
