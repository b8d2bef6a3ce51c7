server_dependencies = [
  host_backend,
  net,
  schema,
  dependency('spdlog', include_type: 'system'),
  json,
]
server = declare_dependency(
  link_with: static_library(
    'server',
    'ipc/channel.cpp',
    'supervisor/gate.cpp',
    'supervisor/listener.cpp',
    'supervisor/sessions.cpp',
    'supervisor/state_folder.cpp',
    'supervisor/supervisor.cpp',
    'supervisor/worker_process.cpp',
    'worker/backends.cpp',
    'worker/executor.cpp',
    'worker/failures.cpp',
    'worker/interpreter.cpp',
    'worker/session.cpp',
    'worker/storage_table.cpp',
    'worker/worker.cpp',
    dependencies: server_dependencies,
  ),
  dependencies: server_dependencies,
)

server_program = executable(
  'teletensor',
  'cli/main.cpp',
  'cli/operator_commands.cpp',
  dependencies: [server, dependency('CLI11', include_type: 'system')],
  build_rpath: '$ORIGIN/../shared/backends/cpu:$ORIGIN/../shared/backends/libtorch',
  install: true,
  install_rpath: '$ORIGIN' / fs.relative_to(plugin_dir, get_option('bindir')),
)
