// The `teletensor` command. It turns its arguments into checked values, and errors into one line.
// It is the only place that joins the server's commands and the client's.

#include <kj/exception.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <iostream>

#include "client/cli/link_commands.h"
#include "client/cli/run_command.h"
#include "client/connection/saved_servers.h"
#include "command/action.h"
#include "command/usage_error.h"
#include "command/user_commands.h"
#include "server/cli/cache_commands.h"
#include "server/cli/doctor.h"
#include "server/cli/operator_commands.h"
#include "server/cli/status_views.h"
#include "server/compiler/compiler.h"
#include "server/store/keeper.h"
#include "server/supervisor/log.h"
#include "server/supervisor/supervisor.h"
#include "server/worker/worker.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

constexpr const char* kGroup = "Commands for a server's operator";

// The flag, or else the variable unless that is empty.
std::optional<std::string> or_variable(const std::optional<std::string>& flag, const char* name) {
  const char* const value = std::getenv(name);
  if (flag || value == nullptr || strip_pasted(value).empty()) return flag;
  return std::string(strip_pasted(value));
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "teletensor " TELETENSOR_VERSION);
    app_.require_subcommand(0, 1);
    app_.failure_message(
        [](const CLI::App*, const CLI::Error& error) { return usage_error(error.what()); });
    users_ = std::make_unique<UserCommands>(app_);
    add_own_machine();
    add_serve();
    add_user_management();
    add_cache();
    add_worker();
    add_compiler();
    add_keeper();
  }

  int run(int argc, char** argv) {
    client::hand_run_to_python(argc, argv);
    CLI11_PARSE(app_, argc, argv);
    if (const std::optional<bool> is_well = run_on_own_machine()) return *is_well ? 0 : 1;
    if (const std::optional<bool> is_well = users_->run()) return *is_well ? 0 : 1;
    if (action_) return action_() ? 0 : 1;
    std::cerr << app_.help();
    return 2;
  }

 private:
  // The action returns nothing, or whether all is well.
  template <class Action>
  CLI::App& command(CLI::App& parent, const char* name, const char* help, Action action,
                    bool has_state = true) {
    CLI::App& added = *parent.add_subcommand(name, help)->group(kGroup);
    if (has_state) state_option(added);
    added.callback([this, action] { action_ = with_verdict(action); });
    return added;
  }

  // For a value that may have been pasted, with quotes or a line end around it.
  template <class Value>
  static CLI::Option& option(CLI::App& to, const std::string& flag, Value& value,
                             const std::string& form = {}, const std::string& help = {}) {
    return *path_option(to, flag, value, form, help).transform([](const std::string& text) {
      return std::string(strip_pasted(text));
    });
  }

  template <class Value>
  static CLI::Option& path_option(CLI::App& to, const std::string& flag, Value& value,
                                  const std::string& form, const std::string& help) {
    return *to.add_option(flag, value, help)->option_text(form);
  }

  // With no keys, all of them.
  void settings(CLI::App& to, std::initializer_list<std::string_view> keys) {
    for (const SettingField& field : setting_fields()) {
      if (keys.size() == 0 || std::ranges::count(keys, field.key) > 0)
        option(to, field.flag(), settings_.typed[field.key], field.form, field.help);
    }
  }

  void state_option(CLI::App& to) {
    path_option(to, "--state", state_, "DIR", "The server's folder [~/.local/state/teletensor]");
  }

  void config_option(CLI::App& to) {
    path_option(to, "--config", config_, "FILE",
                "A TOML file of the server's settings [config.toml in its folder]");
  }

  StateFolder state() const {
    const std::optional<std::string> path = or_variable(state_, "TELETENSOR_STATE");
    if (!path) return StateFolder(StateFolder::default_path());
    if (path->empty()) throw Error(ErrorKind::kValue, "--state is empty; name a folder");
    return StateFolder(expand_home(*path));
  }

  ConfigFile config_file() const {
    const std::optional<std::string> path = or_variable(config_, "TELETENSOR_CONFIG");
    if (path && path->empty()) throw Error(ErrorKind::kValue, "--config is empty; name a file");
    return {path ? expand_home(*path) : state().path() / "config.toml", path.has_value()};
  }

  void add_serve() {
    CLI::App& added = command(app_, "serve", "Run the server", [this] {
      const SettingTexts merged = settings_.over(config_file());
      if (print_config_) {
        std::cout << merged.to_toml();
        return;
      }
      ServeOptions options{merged.parse(),
                           [this] { return settings_.over(config_file()).parse().peers; },
                           merged.worker_arguments(state().path()), stop_at_end_of_input_};
      // Such a server's folder goes with it, so a client must not wait for it to come back.
      if (stop_at_end_of_input_ && !options.limits.park_seconds) options.limits.park_seconds = 0;
      start_log(options.json_log);
      // A log that nobody reads any more, or a cache that may not grow, must not end the sessions.
      for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
      serve(state(), options);
    });
    config_option(added);
    settings(added, {});
    added.add_flag("--print-config", print_config_, "Check and print the settings, and exit");
    added.add_flag("--stop-at-end-of-input", stop_at_end_of_input_)->group("");
  }

  void add_user_management() {
    CLI::App& inviting = command(
        app_, "invite", "Print a new link for a user, and set the user's limits",
        [this] { invite(state(), parse_user_name(name_), settings_, config_file(), expires_); });
    option(inviting, "NAME", name_).required();
    config_option(inviting);
    settings(inviting, {"advertise"});
    for (const LimitField& field : kLimitFields) settings(inviting, {field.key});
    option(inviting, "--devices", settings_.typed["devices"], "LIST",
           "Those that the user gets, such as cuda:0,2 [all]");
    option(inviting, "--expires", expires_, "TIME",
           "When all of the user's links end, such as 30d [never]");
    CLI::App& revoking = command(app_, "revoke", "End a user's links and sessions", [this] {
      revoke(state(), parse_user_name(name_), deletes_store_);
    });
    option(revoking, "NAME", name_).required();
    revoking.add_flag("--delete-store", deletes_store_, "Also delete what the user has stored");
    CLI::App& kicking = command(app_, "kick", "End a session", [this] { kick(state(), name_); });
    option(kicking, "SESSION", name_, {}, "Its id, or the start of that").required();
    option(command(app_, "drain", "Warn the clients, wait for them to finish, and stop the server",
                   [this] { drain(state(), deadline_); }),
           "--deadline", deadline_, "TIME", "The longest to wait [10min]");
  }

  void add_cache() {
    CLI::App& cache = *app_.add_subcommand("cache", "Manage the cache of weights")
                           ->group(kGroup)
                           ->require_subcommand(1);
    cache.add_option("--state", state_)->group("");
    CLI::App& adding =
        command(cache, "add", "Fill it from safetensors files on this machine", [this] {
          std::vector<std::filesystem::path> paths(paths_.size());
          std::ranges::transform(paths_, paths.begin(), expand_home);
          return add_to_cache(state(), parse_user_name(user_.value_or("owner")), paths);
        });
    adding.add_option("PATH", paths_, "Files, or folders that have them")->required();
    option(adding, "--user", user_, "NAME", "Whose cache [owner]");
    command(cache, "list", "Show what each user has", [this] { list_caches(state()); });
    option(command(cache, "clear", "Empty it",
                   [this] {
                     clear_caches(state(),
                                  user_ ? std::optional(parse_user_name(*user_)) : std::nullopt);
                   }),
           "--user", user_, "NAME", "Whose cache [everyone's]");
  }

  // These three of the users' commands are about this machine too.
  void add_own_machine() {
    for (const char* const name : {"top", "status", "doctor"})
      state_option(*app_.get_subcommand(name));
    CLI::App& checking = *app_.get_subcommand("doctor");
    config_option(checking);
    settings(checking, {"devices", "peers", "isolation", "compiler", "op_libraries"});
  }

  // Nothing if the command is about another machine's server. That is so if it names one, or if the
  // user has one and this machine has never served.
  std::optional<bool> run_on_own_machine() const {
    if (users_->server()) return std::nullopt;
    const bool has_remote = client::server_variable() || !client::saved_names().empty();
    if (app_.got_subcommand("doctor")) {
      const bool can_serve = doctor(settings_.over(config_file()), state());
      if (!client::server_variable() && client::saved_names().size() != 1) return can_serve;
      std::cout << (client::server_variable() ? "The link in TELETENSOR_SERVER:\n"
                                              : "The saved link:\n")
                << std::flush;
      return client::check_link(std::nullopt) && can_serve;
    }
    if (!app_.got_subcommand("top") && !app_.got_subcommand("status")) return std::nullopt;
    if (has_remote && !or_variable(state_, "TELETENSOR_STATE") && !state().read().address)
      return std::nullopt;
    return app_.got_subcommand("top") ? run_top(state())
                                      : print_status(state(), users_->wants_json());
  }

  void add_worker() {
    CLI::App& worker = command(
        app_, "worker", "",
        [this] {
          const ServerSettings given = settings_.parse();
          if (probe_) run_gpu_probe(given.devices);
          run_worker(given, {{paths_.begin(), paths_.end()}, name_});
        },
        false);
    worker.group("")->add_option("--hide", paths_);
    worker.add_option("--own-folder", name_);
    worker.add_flag("--probe", probe_);
    settings(worker, {});
  }

  void add_compiler() {
    CLI::App& compiler = command(
        app_, "compiler", "",
        [this] {
          const ServerSettings given = settings_.parse();
          run_compiler({given.compiler, given.isolation, {paths_.begin(), paths_.end()}, kind_},
                       GraphCache(name_, kept_bytes_));
        },
        false);
    compiler.group("")->add_option("--hide", paths_);
    compiler.add_option("--kind", kind_);
    compiler.add_option("--graphs", name_);
    compiler.add_option("--keep", kept_bytes_);
    settings(compiler, {});
  }

  void add_keeper() {
    CLI::App& keeper = command(
        app_, "keeper", "",
        [this] {
          run_keeper(StoreFolder(name_, kept_bytes_),
                     {settings_.parse(), {paths_.begin(), paths_.end()}});
        },
        false);
    keeper.group("")->add_option("--hide", paths_);
    keeper.add_option("--folder", name_);
    keeper.add_option("--keep", kept_bytes_);
    settings(keeper, {});
  }

  CLI::App app_{"Uses another machine's GPUs, or lends this one's.", "teletensor"};
  std::function<bool()> action_;
  std::unique_ptr<UserCommands> users_;
  SettingTexts settings_;
  std::optional<std::string> state_, config_, expires_, user_;
  std::string name_;
  std::string kind_;
  std::uint64_t kept_bytes_ = 0;
  std::string deadline_ = "10min";
  std::vector<std::string> paths_;
  bool deletes_store_ = false;
  bool probe_ = false;
  bool print_config_ = false;
  bool stop_at_end_of_input_ = false;
};

}  // namespace
}  // namespace teletensor::server

int main(int argc, char** argv) {
  try {
    return teletensor::server::CommandLine().run(argc, argv);
  } catch (const kj::Exception& error) {
    std::cerr << teletensor::failure_line(error.getDescription().cStr());
  } catch (const std::exception& error) {
    std::cerr << teletensor::failure_line(error.what());
  }
  return 1;
}
