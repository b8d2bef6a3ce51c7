connection = declare_dependency(
  link_with: static_library(
    'connection',
    'connection/connection.cpp',
    'connection/handshake.cpp',
    'connection/peer.cpp',
    'connection/routes.cpp',
    'connection/stream.cpp',
    'connection/transport.cpp',
    dependencies: [collective, net],
  ),
  dependencies: [collective, net],
)

subdir('cpp')
if have_torch
  subdir('python/teletensor')
endif
