// The `teletensor` command of a build that has no server.

#include <kj/exception.h>

#include <iostream>

#include "client/cli/run_command.h"
#include "command/usage_error.h"
#include "command/user_commands.h"
#include "shared/base/error.h"

namespace teletensor::client {
namespace {

int run(int argc, char** argv) {
  CLI::App app("Uses teletensor servers.", "teletensor");
  app.set_version_flag("--version", "teletensor " TELETENSOR_VERSION);
  app.require_subcommand(1)->failure_message(
      [](const CLI::App*, const CLI::Error& error) { return usage_error(error.what()); });
  app.footer("This is a client-only build. The server and its commands run on Linux.");
  UserCommands commands(app);  // NOLINT(misc-const-correctness): parsing fills it in
  hand_run_to_python(argc, argv);
  if (argc > 1 && argv[1][0] != '-' && app.get_subcommand_no_throw(argv[1]) == nullptr) {
    throw Error(ErrorKind::kUnsupported, "this is a client-only build, which has no command '",
                printable(argv[1]), "'; the server and its commands run on Linux");
  }
  CLI11_PARSE(app, argc, argv);
  return commands.run().value_or(false) ? 0 : 1;
}

}  // namespace
}  // namespace teletensor::client

int main(int argc, char** argv) {
  try {
    return teletensor::client::run(argc, argv);
  } catch (const kj::Exception& error) {
    std::cerr << teletensor::failure_line(error.getDescription().cStr());
  } catch (const std::exception& error) {
    std::cerr << teletensor::failure_line(error.what());
  }
  return 1;
}
