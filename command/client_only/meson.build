# Where there is a server, its program has these commands too, and this one is only for the tests.
executable(
  'teletensor',
  'main.cpp',
  dependencies: user_command_line,
  build_by_default: not (have_server and in_wheel),
  install: not have_server,
  install_dir: program_dir,
)
