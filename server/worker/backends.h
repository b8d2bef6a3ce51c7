// The backends that a worker can give its session. They are loaded ahead of need, since the client
// says which it wants only when it attaches.
#pragma once

#include "shared/backends/backend.h"

namespace teletensor::server {

class Backends {
 public:
  // Throws if none can serve the devices.
  explicit Backends(const BackendOptions& options);

  const std::vector<DeviceName>& devices() const { return devices_; }

  // Throws if the server lacks it. There is no native backend for GPUs, so LibTorch stands in.
  Backend& choose(bool native);

 private:
  std::vector<DeviceName> devices_;
  std::unique_ptr<Backend> libtorch_;
  std::string why_no_libtorch_;
  std::unique_ptr<Backend> native_;
};

}  // namespace teletensor::server
