// The Sandbox is what a worker gives up, so that a client who takes it over gets little more than
// its own session. docs/security.md has the threat model.
#pragma once

#include <filesystem>
#include <vector>

#include "server/worker/file_rules.h"

namespace teletensor::server {

enum class Isolation : std::uint8_t {
  kAuto,  // Landlock, or without it a uid of its own if the server is root.
  kUid,
  kOff,
};

Isolation parse_isolation(std::string_view text);

class Sandbox {
 public:
  // Confines this process, which must have one thread, and must have loaded its plugins.
  Sandbox(Isolation isolation, const SandboxNeeds& needs, const SandboxPaths& paths);

  // Whether `close` will change this process's uid.
  bool changes_uid() const { return needs_uid_; }
  // Takes the last step, once the backends have started.
  void close();

  // For people to read. There are no weaknesses if all is in force.
  std::string protections() const;
  std::string weaknesses() const;
  // Whether nothing keeps it from the server's key, although isolation is not off.
  bool can_read_key() const { return can_read_key_; }

 private:
  bool needs_uid_ = false;
  bool can_read_key_ = false;
  std::vector<std::string> protections_;
  std::vector<std::string> weaknesses_;
};

}  // namespace teletensor::server
