subdir('simulator')

programs += {
  'cuda': executable(
    'cuda-tests',
    'dnn_test.cpp',
    'plan_test.cpp',
    cpp_args: '-DTELETENSOR_DRIVER_STUB="@0@"'.format(cuda_driver_stub),
    link_with: cuda_host_code,
    dependencies: [cuda_libraries, gtest],
  ),
}
