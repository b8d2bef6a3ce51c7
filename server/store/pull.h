// A Pull brings a model from the operator's hub into a store, as the entry REPOSITORY@COMMIT. A
// confined Python helper, pulling.py, talks to the hub, and streams the entry's body through a
// socket. So what a hub sends is parsed only there, and nothing but the draft touches the disk.
#pragma once

#include "server/compiler/process_group.h"
#include "server/settings/server_settings.h"
#include "server/store/entry_file.h"
#include "server/store/store_folder.h"

namespace teletensor::server {

struct PullOptions {
  ServerSettings settings;
  std::vector<std::filesystem::path> secrets;  // See SandboxPaths.
};

class Pull {
 public:
  struct Model {
    std::string repository;
    std::string revision;
    std::string token;  // It goes only to the helper, through its socket.
  };

  struct Progress {
    std::uint64_t done_bytes = 0;
    std::uint64_t total_bytes = 0;
    std::string name;  // Once the entry is whole.
  };

  Pull(const StoreFolder& folder, const PullOptions& options, const Model& model);

  bool is_under_way() const { return helper_.has_value(); }
  // Works for about that long, unless it ends sooner.
  void go_on(std::chrono::milliseconds time);
  // Throws if it has failed.
  Progress progress() const;

 private:
  MessageStream& start_helper();
  void take(const Message& message, MessageStream& helper);
  void watch(const ProcessGroup& helper);

  const StoreFolder& folder_;
  const PullOptions& options_;
  std::string repository_;
  std::optional<ProcessGroup> helper_;
  std::chrono::steady_clock::time_point last_heard_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point last_measured_ = last_heard_;
  std::string name_;
  std::string draft_;
  std::optional<EntryWriter> writer_;
  Progress progress_;
  std::optional<Error> failure_;
};

}  // namespace teletensor::server
