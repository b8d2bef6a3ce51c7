gtest = dependency('gtest_main', required: get_option('tests'), include_type: 'system')
if not gtest.found() or not have_torch
  subdir_done()
endif

test(
  'cpp',
  executable(
    'cpp-tests',
    'cpp/client/handshake_test.cpp',
    'cpp/server/session_test.cpp',
    'cpp/shared/client_hello_test.cpp',
    'cpp/shared/layout_test.cpp',
    'cpp/shared/link_test.cpp',
    'cpp/shared/signature_test.cpp',
    'cpp/shared/text_test.cpp',
    'cpp/shared/tls_stream_test.cpp',
    'cpp/test_server.cpp',
    dependencies: [connection, gtest, dependency('gtest', include_type: 'system')],
  ),
  depends: [server_program, libtorch_backend],
  env: environment({'PATH': fs.parent(server_program.full_path())}, method: 'prepend'),
  timeout: 300,
)
