// The backends that a worker can give its session. They are loaded ahead of need, since the client
// says which it wants only when it attaches.
#pragma once

#include "shared/backends/backend.h"

namespace teletensor::server {

class Backends {
 public:
  // Throws if none can serve the devices. It sets variables of the environment, so it must come
  // before other threads.
  explicit Backends(const BackendOptions& options);

  const std::vector<DeviceName>& devices() const { return devices_; }

  // Empty if the server has LibTorch.
  const std::string& why_no_libtorch() const { return why_no_libtorch_; }

  // A backend on some of those devices. Throws if the server lacks it. LibTorch can stand in
  // for the native one.
  std::unique_ptr<Backend> make(bool native, const BackendOptions& options) const;

 private:
  std::vector<DeviceName> devices_;

  std::string why_no_libtorch_;
  std::string native_;  // The plugin's name, if there is one.
};

}  // namespace teletensor::server
