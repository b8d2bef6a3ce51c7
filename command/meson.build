subdir('client_only')
if not have_server
  subdir_done()
endif

server_program = executable(
  'teletensor',
  'main.cpp',
  dependencies: [operator_commands, user_commands, cli11],
  build_rpath: in_wheel ? '' : plugin_rpath.replace('@', '$ORIGIN/..'),
  install: true,
  install_dir: program_dir,
  install_rpath: program_rpath,
)
