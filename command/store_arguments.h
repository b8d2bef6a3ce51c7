// These are the commands `store` and `pull`, which a client-only build has too.
#pragma once

#include <CLI/CLI.hpp>

#include "client/cli/store_commands.h"

namespace teletensor {

class StoreArguments {
 public:
  explicit StoreArguments(CLI::App& app) {
    CLI::App& store =
        *app.add_subcommand("store", "List, send, fetch or remove what you keep on a server")
             ->require_subcommand(1);
    add(store, "list", "Show your entries", [this] { client::print_store(link()); });

    CLI::App& put = add(store, "put", "Send a safetensors file",
                        [this] { client::put_in_store(link(), path_, name_); });
    put.add_option("FILE", path_)->required();
    put.add_option("NAME", name_, "[the file's, without its extension]");

    CLI::App& get = add(store, "get", "Fetch an entry, as a safetensors file",
                        [this] { client::get_from_store(link(), name_, path_, overwrites_); });
    get.add_option("NAME", name_)->required();
    get.add_option("FILE", path_, "A file or a folder [NAME.safetensors]");
    get.add_flag("--force", overwrites_, "Replace the file if it exists");

    add(store, "remove", "Delete entries", [this] { client::remove_entries(link(), names_); })
        .add_option("NAME", names_)
        ->required();

    CLI::App& pull = add(app, "pull", "Have a server fetch a model from its hub into your store",
                         [this] { client::pull_model(link(), model()); });
    pull.add_option("REPOSITORY", name_, "Such as distilbert/distilgpt2")->required();
    pull.add_option("--revision", revision_, "A branch, a tag or a commit [main]")
        ->option_text("NAME");
    pull.add_flag("--send-token", sends_token_, "Lend the server $HF_TOKEN, for a gated model");
  }

  // Runs the one of these that was given, and says whether there was one.
  bool run() const {
    if (action_) action_();
    return bool(action_);
  }

 private:
  CLI::App& add(CLI::App& parent, const char* name, const char* help,
                const std::function<void()>& action) {
    CLI::App& added = *parent.add_subcommand(name, help);
    added.add_option("--server", link_, "Your link [$TELETENSOR_SERVER]")->option_text("LINK");
    return *added.callback([this, action] { action_ = action; });
  }

  static std::string variable(const char* name) {
    const char* const value = std::getenv(name);
    return std::string(strip_pasted(value != nullptr ? value : ""));
  }

  net::Link link() const {
    const std::string given = link_.empty() ? variable("TELETENSOR_SERVER") : link_;
    if (!given.empty()) return net::Link::parse(given);
    throw Error(ErrorKind::kBadLink,
                "there is no link; give yours with --server, or put it in TELETENSOR_SERVER");
  }

  client::HubModel model() const {
    const std::string token = sends_token_ ? variable("HF_TOKEN") : "";
    if (sends_token_ && token.empty())
      throw Error(ErrorKind::kValue, "--send-token needs your hub's token in HF_TOKEN");
    return {std::string(strip_pasted(name_)), std::string(strip_pasted(revision_)), token};
  }

  std::function<void()> action_;
  std::string link_;
  std::string name_;
  std::vector<std::string> names_;
  std::string path_;
  std::string revision_ = "main";
  bool overwrites_ = false;
  bool sends_token_ = false;
};

}  // namespace teletensor
