// The `teletensor` command: turns its arguments into checked values, and errors into one line.

#include <kj/exception.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "server/cli/doctor.h"
#include "server/cli/operator_commands.h"
#include "server/cli/serve_settings.h"
#include "server/worker/worker.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

// A shell leaves the tilde of --state=~/folder alone.
std::filesystem::path expand_home(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

struct Flags {
  std::optional<std::string> state;
  std::optional<std::string> config;
  ServeSettings settings;
  std::string name;
  bool json = false;
  bool print_config = false;
  bool stop_at_end_of_input = false;

  StateFolder state_folder() const {
    if (!state) return StateFolder(StateFolder::default_path());
    if (state->empty()) throw Error(ErrorKind::kValue, "--state is empty; name a folder");
    return StateFolder(expand_home(*state));
  }

  ConfigFile config_file() const {
    if (config && config->empty()) throw Error(ErrorKind::kValue, "--config is empty; name a file");
    return {config ? expand_home(*config) : state_folder().path() / "config.toml",
            config.has_value()};
  }
};

void run_serve(const Flags& flags) {
  const StateFolder state = flags.state_folder();
  const ConfigFile file = flags.config_file();
  const ServeSettings settings = flags.settings.over(file);
  ServeOptions options = settings.options();
  if (flags.print_config) {
    std::cout << settings.to_toml();
    return;
  }
  options.peers = [own = flags.settings, file] { return own.over(file).allowlist(); };
  options.stop_at_end_of_input = flags.stop_at_end_of_input;
  spdlog::set_default_logger(spdlog::stderr_color_st("teletensor"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S %^%l%$: %v");
  std::signal(SIGPIPE, SIG_IGN);  // A log that nobody reads any more must not end the sessions.
  serve(state, options);
}

int run(int argc, char** argv) {
  Flags flags;
  CLI::App app("Lends this machine's GPUs to other machines.", "teletensor");
  app.set_version_flag("--version", "teletensor " TELETENSOR_VERSION);
  app.require_subcommand(0, 1);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return concat("teletensor: ", printable(error.what()), "; see --help\n");
  });
  CLI::App* const serve = app.add_subcommand("serve", "Run the server");
  CLI::App* const invite = app.add_subcommand("invite", "Print a new link for a user");
  CLI::App* const revoke = app.add_subcommand("revoke", "End a user's links and sessions");
  CLI::App* const status = app.add_subcommand("status", "Show the users and sessions");
  CLI::App* const doctor =
      app.add_subcommand("doctor", "Check that this machine can serve its devices");
  CLI::App* const worker = app.add_subcommand("worker")->group("");

  serve->add_option("--listen", flags.settings.listen, "Where to listen; port 0 picks a free port")
      ->option_text("HOST:PORT [127.0.0.1:7447]");
  serve
      ->add_option("--peer-address", flags.settings.peer_address,
                   "Where other servers reach this one")
      ->option_text("HOST[:PORT]");
  serve
      ->add_option("--peers", flags.settings.peers,
                   "The servers that this one may dial, such as gpu2,10.0.0.0/24")
      ->option_text("LIST");
  for (CLI::App* const command : {serve, doctor}) {
    command
        ->add_option("--config", flags.config,
                     "A TOML file of the server's settings [config.toml in its folder]")
        ->option_text("FILE");
  }
  serve->add_flag("--print-config", flags.print_config, "Check and print the settings, and exit");
  serve->add_flag("--stop-at-end-of-input", flags.stop_at_end_of_input)->group("");
  status->add_flag("--json", flags.json, "Print JSON");
  for (CLI::App* const command : {serve, doctor, worker}) {
    command
        ->add_option("--devices", flags.settings.devices,
                     "cpu:N or cuda:0,1 [every GPU, else one CPU]")
        ->option_text("LIST");
  }
  for (CLI::App* const command : {serve, worker}) {
    command
        ->add_option("--threads", flags.settings.threads,
                     "For each session's ops on the CPU [all cores]")
        ->check(CLI::Range(0, 1024))
        ->option_text("N");
  }
  for (CLI::App* const command : {serve, invite}) {
    command->add_option("--advertise", flags.settings.advertise, "The address to put in links")
        ->option_text("HOST[:PORT]");
    command
        ->add_option("--memory", flags.settings.memory,
                     "A session's limit on each device, such as 8GiB")
        ->option_text("SIZE");
  }
  for (CLI::App* const command : {invite, revoke})
    command->add_option("NAME", flags.name)->required();
  for (CLI::App* const command : {serve, doctor, invite, revoke, status}) {
    command->add_option("--state", flags.state, "The server's folder [~/.local/state/teletensor]")
        ->option_text("DIR");
  }
  CLI11_PARSE(app, argc, argv);

  if (*serve) {
    run_serve(flags);
  } else if (*worker) {
    run_worker({parse_devices(flags.settings.devices.value_or("auto")),
                flags.settings.threads.value_or(0)});
  } else if (*doctor) {
    const ServeSettings settings = flags.settings.over(flags.config_file());
    return server::doctor(parse_devices(settings.devices.value_or("auto"))) ? 0 : 1;
  } else if (*invite) {
    server::invite(flags.state_folder(), parse_user_name(flags.name), flags.settings.memory_bytes(),
                   flags.settings.advertised());
  } else if (*revoke) {
    server::revoke(flags.state_folder(), parse_user_name(flags.name));
  } else if (*status) {
    return print_status(flags.state_folder(), flags.json) ? 0 : 1;
  } else {
    std::cerr << app.help();
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace teletensor::server

int main(int argc, char** argv) {
  try {
    return teletensor::server::run(argc, argv);
  } catch (const kj::Exception& error) {
    std::cerr << "teletensor: " << error.getDescription().cStr() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "teletensor: " << error.what() << '\n';
  }
  return 1;
}
