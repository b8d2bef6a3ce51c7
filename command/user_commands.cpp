#include "command/user_commands.h"

#include "client/cli/link_commands.h"
#include "client/cli/login_commands.h"
#include "client/cli/overview.h"
#include "client/cli/store_commands.h"
#include "client/connection/saved_servers.h"
#include "command/action.h"

namespace teletensor {
namespace {

constexpr const char* kGroup = "Commands for users";
constexpr const char* kServerHelp =
    "A saved server's name, or a link [$TELETENSOR_SERVER, or the only one that is saved]";

std::string hub_token() {
  const char* const value = std::getenv("HF_TOKEN");
  if (value != nullptr && !strip_pasted(value).empty()) return std::string(strip_pasted(value));
  throw Error(ErrorKind::kValue, "--send-token needs your hub's token in HF_TOKEN");
}

}  // namespace

// The action returns nothing, or whether all is well.
template <class Action>
CLI::App& UserCommands::add(CLI::App& parent, const char* name, const char* help,
                            const Action& action) {
  return *parent.add_subcommand(name, help)->group(kGroup)->callback([this, action] {
    action_ = with_verdict(action);
  });
}

CLI::App& UserCommands::with_server(CLI::App& command, bool is_positional) {
  command.add_option(is_positional ? "SERVER,--server" : "--server", server_, kServerHelp)
      ->option_text("NAME");
  return command;
}

UserCommands::UserCommands(CLI::App& app) {
  add_login(app);
  app.add_subcommand("run", "Run a program that was written for CUDA on a server")->group(kGroup);
  add_monitoring(app);
  add_store(app);
  with_server(add(app, "doctor", "Check a link, or on a server the machine itself",
                  [this] { return client::check_link(server_); }));
  with_server(add(app, "bench", "Measure a link's round trip, op rate and bandwidth",
                  [this] { client::bench_link(link()); }));
}

std::optional<bool> UserCommands::run() const {
  return action_ ? std::optional(action_()) : std::nullopt;
}

net::Link UserCommands::link() const { return client::find_link(server_); }

void UserCommands::add_login(CLI::App& app) {
  CLI::App& login =
      add(app, "login", "Save a link under a name, or list the saved servers", [this] {
        name_.empty() ? client::print_saved_servers() : client::log_in(name_, server_, replaces_);
      });
  login.add_option("NAME", name_, "Such as lab");
  login.add_option("LINK", server_, "[read from standard input]");
  login.add_flag("--force", replaces_, "Replace the link that the name has");
  add(app, "logout", "Forget a saved server", [this] { client::log_out(name_); })
      .add_option("NAME", name_)
      ->required();
}

void UserCommands::add_monitoring(CLI::App& app) {
  with_server(add(app, "top", "Watch the GPUs and your sessions, or on a server everyone's",
                  [this] { client::watch_overview(link()); }));
  with_server(add(app, "status", "Show the GPUs and your sessions, or on a server everyone's",
                  [this] { client::print_overview(link(), wants_json_); }))
      .add_flag("--json", wants_json_, "Print JSON");
  with_server(add(app, "sessions", "List or end your own sessions on a server",
                  [this] { client::print_sessions(link(), std::string(strip_pasted(name_))); }))
      .add_option("--end", name_, "Ends the session whose id starts so, or all")
      ->option_text("ID");
}

void UserCommands::add_store(CLI::App& app) {
  const auto add_on_server = [this](CLI::App& parent, const char* name, const char* help,
                                    const std::function<void()>& action) -> CLI::App& {
    return with_server(add(parent, name, help, action), /*is_positional=*/false);
  };
  CLI::App& store =
      *app.add_subcommand("store", "List, send, fetch or remove what you keep on a server")
           ->group(kGroup)
           ->require_subcommand(1);
  add_on_server(store, "list", "Show your entries", [this] { client::print_store(link()); });

  CLI::App& put = add_on_server(store, "put", "Send a safetensors file",
                                [this] { client::put_in_store(link(), path_, name_); });
  put.add_option("FILE", path_)->required();
  put.add_option("NAME", name_, "[the file's, without its extension]");

  CLI::App& get = add_on_server(store, "get", "Fetch an entry, as a safetensors file", [this] {
    client::get_from_store(link(), name_, path_, replaces_);
  });
  get.add_option("NAME", name_)->required();
  get.add_option("FILE", path_, "A file or a folder [NAME.safetensors]");
  get.add_flag("--force", replaces_, "Replace the file if it exists");

  add_on_server(store, "remove", "Delete entries",
                [this] { client::remove_entries(link(), names_); })
      .add_option("NAME", names_)
      ->required();

  CLI::App& pull = add_on_server(
      app, "pull", "Have a server fetch a model from its hub into your store", [this] {
        const std::string token = sends_token_ ? hub_token() : "";
        client::pull_model(link(), {std::string(strip_pasted(name_)),
                                    std::string(strip_pasted(revision_)), token});
      });
  pull.add_option("REPOSITORY", name_, "Such as distilbert/distilgpt2")->required();
  pull.add_option("--revision", revision_, "A branch, a tag or a commit [main]")
      ->option_text("NAME");
  pull.add_flag("--send-token", sends_token_, "Lend the server $HF_TOKEN, for a gated model");
}

}  // namespace teletensor
