// The `teletensor` command of a build that has no server.

#include <kj/exception.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "client/cli/link_commands.h"
#include "client/cli/run_command.h"
#include "command/store_arguments.h"
#include "command/usage_error.h"
#include "shared/base/error.h"

namespace teletensor::client {
namespace {

int run(int argc, char** argv) {
  CLI::App app("Uses teletensor servers.", "teletensor");
  app.set_version_flag("--version", "teletensor " TELETENSOR_VERSION);
  app.require_subcommand(1)->failure_message(
      [](const CLI::App*, const CLI::Error& error) { return usage_error(error.what()); });
  app.footer("This is a client-only build. The server and its commands run on Linux.");
  std::string link;
  std::string end;
  CLI::App* const doctor = app.add_subcommand("doctor", "Check a link");
  CLI::App* const bench = app.add_subcommand("bench", kBenchHelp);
  CLI::App* const sessions =
      app.add_subcommand("sessions", "List or end your own sessions on a server");
  for (CLI::App* const command : {doctor, bench, sessions})
    command->add_option("LINK", link)->envname("TELETENSOR_SERVER")->required();
  sessions->add_option("--end", end, "Ends the session whose id starts so, or all")
      ->option_text("ID");
  StoreArguments store(app);
  app.add_subcommand("run", kRunHelp);
  hand_run_to_python(argc, argv);
  if (argc > 1 && argv[1][0] != '-' && app.get_subcommand_no_throw(argv[1]) == nullptr) {
    throw Error(ErrorKind::kUnsupported, "this is a client-only build, which has no command '",
                printable(argv[1]), "'; the server and its commands run on Linux");
  }
  CLI11_PARSE(app, argc, argv);
  if (store.run()) return 0;
  if (doctor->parsed()) return check_link(link) ? 0 : 1;
  bench->parsed() ? bench_link(net::Link::parse(link))
                  : print_sessions(net::Link::parse(link), std::string(strip_pasted(end)));
  return 0;
}

}  // namespace
}  // namespace teletensor::client

int main(int argc, char** argv) {
  try {
    return teletensor::client::run(argc, argv);
  } catch (const kj::Exception& error) {
    std::cerr << "teletensor: " << error.getDescription().cStr() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "teletensor: " << error.what() << '\n';
  }
  return 1;
}
