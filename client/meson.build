connection = declare_dependency(
  link_with: static_library(
    'connection',
    'connection/backlog.cpp',
    'connection/batch_wire.cpp',
    'connection/capture.cpp',
    'connection/completion.cpp',
    'connection/connection.cpp',
    'connection/encoder.cpp',
    'connection/failures.cpp',
    'connection/handshake.cpp',
    'connection/program_table.cpp',
    'connection/saved_servers.cpp',
    'connection/send_window.cpp',
    'connection/stream.cpp',
    'connection/stream_store.cpp',
    'connection/stream_timings.cpp',
    'connection/transport.cpp',
    'connection/undo_log.cpp',
    'group/group.cpp',
    'group/remote_group.cpp',
    'group/routes.cpp',
    'store/store.cpp',
    dependencies: [collective, file_formats, net],
  ),
  dependencies: [collective, file_formats, net],
)

# The commands of `teletensor` that are for users.
user_commands = declare_dependency(
  link_with: static_library(
    'user-commands',
    'cli/link_commands.cpp',
    'cli/link_speed.cpp',
    'cli/login_commands.cpp',
    'cli/overview.cpp',
    'cli/progress_bar.cpp',
    'cli/run_command.cpp',
    'cli/store_commands.cpp',
    dependencies: connection,
  ),
  dependencies: connection,
)

if in_wheel
  python.install_sources('python/_teletensor_command.py')
endif
if tests_in_wheel or not in_wheel
  subdir('cpp')
endif

python_package = []
if have_torch
  subdir('python/teletensor')
endif
