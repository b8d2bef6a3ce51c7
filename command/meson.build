user_command_line = declare_dependency(
  link_with: static_library('user-command-line', 'user_commands.cpp', dependencies: [user_commands, cli11]),
  dependencies: [user_commands, cli11],
)

subdir('client_only')
if not have_server
  subdir_done()
endif

server_program = executable(
  'teletensor',
  'main.cpp',
  dependencies: [operator_commands, user_command_line],
  build_rpath: in_wheel ? '' : plugin_rpath.replace('@', '$ORIGIN/..'),
  install: true,
  install_dir: program_dir,
  install_rpath: program_rpath,
)
