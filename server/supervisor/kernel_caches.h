// This keeps the GPU kernels that are compiled at run time from one of a user's sessions to the
// next.
//
// A worker enters its sandbox before it has a user, so it gets an empty folder of its own to write
// in. The user's kernels are moved into that for the session, and out again after it. A user has
// one set for each session that they run at once, and never sees another's. Nothing here fails:
// without its kernels a session only compiles them again.
#pragma once

#include "server/supervisor/state_folder.h"

namespace teletensor::server {

class KernelCaches {
 public:
  // It removes the folders of an earlier server's workers.
  explicit KernelCaches(const StateFolder& state);

  std::filesystem::path new_worker_folder();
  // `slot` tells the user's open sessions apart.
  void lend(const std::string& user, std::size_t slot, const std::filesystem::path& folder) const;
  // Once the worker is gone. It removes the worker's folder. With no user, it keeps nothing.
  void take_back(const std::string& user, std::size_t slot,
                 const std::filesystem::path& folder) const;

 private:
  const StateFolder& state_;
  std::filesystem::path workers_;
  std::uint64_t last_number_ = 0;
};

}  // namespace teletensor::server
