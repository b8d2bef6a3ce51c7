connection = declare_dependency(
  link_with: static_library(
    'connection',
    'connection/connection.cpp',
    'connection/handshake.cpp',
    'connection/stream.cpp',
    'connection/transport.cpp',
    dependencies: [net, schema],
  ),
  dependencies: [net, schema],
)

subdir('cpp')
if have_torch
  subdir('python/teletensor')
endif
