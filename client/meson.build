connection = declare_dependency(
  link_with: static_library(
    'connection',
    'connection/batch_wire.cpp',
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

# The commands of `teletensor` that take a link.
user_commands = declare_dependency(
  link_with: static_library('user-commands', 'cli/link_commands.cpp', dependencies: connection),
  dependencies: connection,
)

subdir('cpp')
if have_torch
  subdir('python/teletensor')
endif
