// The `teletensor` command: turns its arguments into checked values, and errors into one line.

#include <kj/exception.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "server/cli/operator_commands.h"
#include "server/supervisor/supervisor.h"
#include "server/worker/worker.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

struct Flags {
  std::optional<std::string> state;
  std::string listen = "127.0.0.1:7447";
  std::optional<std::string> advertise;
  std::string devices = "auto";
  std::optional<std::string> memory;
  unsigned threads = 0;
  std::string name;
  bool json = false;
  bool stop_at_end_of_input = false;

  StateFolder state_folder() const {
    if (!state) return StateFolder(StateFolder::default_path());
    if (state->empty()) throw Error(ErrorKind::kValue, "--state is empty; name a folder");
    // A shell leaves the tilde of --state=~/folder alone.
    const char* const home = std::getenv("HOME");
    return StateFolder(state->starts_with("~/") && home != nullptr ? home + state->substr(1)
                                                                   : *state);
  }

  std::optional<std::uint64_t> memory_bytes() const {
    return memory ? std::optional(parse_bytes(*memory)) : std::nullopt;
  }

  std::optional<net::Endpoint> advertised() const {
    if (!advertise) return std::nullopt;
    net::Endpoint address = endpoint("--advertise", *advertise, 0);
    if (address.is_wildcard()) {
      throw Error(ErrorKind::kValue, "--advertise: nobody can dial ", address.host,
                  "; give the name or address by which clients reach this machine");
    }
    return address;
  }

  static net::Endpoint endpoint(std::string_view flag, const std::string& text,
                                std::uint16_t port) {
    try {
      if (parse_number(strip_pasted(text))) throw Error(ErrorKind::kValue, "the host is missing");
      return net::Endpoint::parse(text, port);
    } catch (const Error& error) {
      throw Error(ErrorKind::kValue, flag, ": ", error.what(), "; write HOST:PORT");
    }
  }
};

void run_serve(const Flags& flags) {
  parse_devices(flags.devices);
  spdlog::set_default_logger(spdlog::stderr_color_st("teletensor"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S %^%l%$: %v");
  std::signal(SIGPIPE, SIG_IGN);  // A log that nobody reads any more must not end the sessions.
  serve(flags.state_folder(),
        {.listen = Flags::endpoint("--listen", flags.listen, net::kDefaultPort),
         .advertise = flags.advertised(),
         .worker_arguments = {"worker", "--devices", flags.devices, "--threads",
                              concat(flags.threads)},
         .memory_limit_bytes = flags.memory_bytes().value_or(0),
         .stop_at_end_of_input = flags.stop_at_end_of_input});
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
  CLI::App* const worker = app.add_subcommand("worker")->group("");

  serve->add_option("--listen", flags.listen, "Where to listen; port 0 picks a free port")
      ->option_text("HOST:PORT [127.0.0.1:7447]");
  serve->add_flag("--stop-at-end-of-input", flags.stop_at_end_of_input)->group("");
  status->add_flag("--json", flags.json, "Print JSON");
  for (CLI::App* const command : {serve, worker}) {
    command->add_option("--devices", flags.devices, "cpu:N or cuda:0,1 [every GPU, else one CPU]")
        ->option_text("LIST");
    command->add_option("--threads", flags.threads, "For each session's ops on the CPU [all cores]")
        ->check(CLI::Range(0, 1024))
        ->option_text("N");
  }
  for (CLI::App* const command : {serve, invite}) {
    command->add_option("--advertise", flags.advertise, "The address to put in links")
        ->option_text("HOST[:PORT]");
    command->add_option("--memory", flags.memory, "A session's limit on each device, such as 8GiB")
        ->option_text("SIZE");
  }
  for (CLI::App* const command : {invite, revoke})
    command->add_option("NAME", flags.name)->required();
  for (CLI::App* const command : {serve, invite, revoke, status}) {
    command->add_option("--state", flags.state, "The server's folder [~/.local/state/teletensor]")
        ->option_text("DIR");
  }
  CLI11_PARSE(app, argc, argv);

  if (*serve) {
    run_serve(flags);
  } else if (*worker) {
    run_worker({parse_devices(flags.devices), flags.threads});
  } else if (*invite) {
    server::invite(flags.state_folder(), parse_user_name(flags.name), flags.memory_bytes(),
                   flags.advertised());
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
