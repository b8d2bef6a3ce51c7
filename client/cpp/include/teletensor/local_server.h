// A LocalServer is a real server on this machine, for a program's own tests.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "teletensor/error.h"

namespace teletensor {

struct LocalServerOptions {
  // More flags for `teletensor serve`, such as "--memory=1GiB". Without --peers or --config, its
  // peers are this machine's loopback.
  std::vector<std::string> flags;
  std::string devices = "cpu:1";
  // A path, or a name to find on the PATH.
  std::string program = "teletensor";
};

// A `teletensor serve` process on a free loopback port. It stops with this object, or else when
// this program ends in any way.
class TELETENSOR_API LocalServer {
 public:
  explicit LocalServer(const LocalServerOptions& options = {});
  LocalServer(LocalServer&&) noexcept;
  LocalServer& operator=(LocalServer&&) noexcept;
  ~LocalServer();

  const std::string& link() const;
  int pid() const;
  // Its temporary state folder, for the operator's commands. Its log is `server.log` there.
  const std::filesystem::path& state() const;

 private:
  struct Process;
  std::unique_ptr<Process> process_;
};

}  // namespace teletensor
