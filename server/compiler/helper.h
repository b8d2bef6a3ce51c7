// A Helper is the Python process in which PyTorch's Inductor compiles one session's graphs. It
// reads what a client has sent, so it is confined as a worker is, except that it may run the
// programs of its toolchain. It writes only in a temporary folder, and answers through a socket.
#pragma once

#include "server/compiler/process_group.h"
#include "server/settings/server_settings.h"
#include "shared/base/temporary_folder.h"

namespace teletensor::server {

// How often a helper's time and memory are looked at.
inline constexpr std::chrono::milliseconds kWatchInterval(200);

struct HelperOptions {
  CompilerSettings settings;
  Isolation isolation = Isolation::kAuto;
  std::vector<std::filesystem::path> secrets;
  std::string kind;  // Of the server's devices.
};

std::string find_python(const CompilerSettings& settings);
// Throws if the operator has turned compiling off.
void require_enabled(const CompilerSettings& settings);

class Helper {
 public:
  // Each wait calls `heed` often, which may throw to end it.
  Helper(const HelperOptions& options, std::function<void()> heed);

  // Throws if the helper crashes or exceeds a limit, after which it is of no use.
  Message ask(const Message& request);
  // The limit that it is over, other than its time, if there is one.
  std::optional<std::string> excess() const { return excess_of(process_); }

 private:
  // It holds the package shared/compilation.
  struct Folder : TemporaryFolder {
    Folder();
  };

  ProcessGroup start() const;
  void enter_folder() const;
  void confine(const Message& toolchain) const;
  Message await(ProcessGroup& process) const;
  std::optional<std::string> excess_of(const ProcessGroup& process) const;

  const HelperOptions& options_;
  std::function<void()> heed_;
  Folder folder_;
  ProcessGroup process_;
  bool has_greeted_ = false;
};

}  // namespace teletensor::server
