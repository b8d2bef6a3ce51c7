// These are the commands for a server's users, which a client-only build has too.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>

#include "shared/net/link.h"

namespace teletensor {

class UserCommands {
 public:
  explicit UserCommands(CLI::App& app);

  // Runs the one that was given, and says whether all is well. Nothing if none was.
  std::optional<bool> run() const;

  // What the command was given as its server.
  const std::optional<std::string>& server() const { return server_; }
  bool wants_json() const { return wants_json_; }

 private:
  template <class Action>
  CLI::App& add(CLI::App& parent, const char* name, const char* help, const Action& action);
  // Adds --server. A command that has no other argument also takes the server without that.
  CLI::App& with_server(CLI::App& command, bool is_positional = true);
  void add_login(CLI::App& app);
  void add_monitoring(CLI::App& app);
  void add_store(CLI::App& app);
  net::Link link() const;

  std::function<bool()> action_;
  std::optional<std::string> server_;
  std::string name_;
  std::vector<std::string> names_;
  std::string path_;
  std::string revision_ = "main";
  bool replaces_ = false;
  bool sends_token_ = false;
  bool wants_json_ = false;
};

}  // namespace teletensor
