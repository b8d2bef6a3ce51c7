subdir('simulator')

programs += {
  'cuda': executable(
    'cuda-tests',
    'dnn_test.cpp',
    'plan_test.cpp',
    link_with: cuda_host_code,
    dependencies: [cuda_libraries, gtest],
  ),
}
