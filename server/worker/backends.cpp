#include "server/worker/backends.h"

#include "shared/backends/host/host_backend.h"

namespace teletensor::server {

Backends::Backends(const BackendOptions& options) : devices_(options.devices) {
  try {
    libtorch_ = load_backend("libtorch", options);
    devices_ = libtorch_->devices();
  } catch (const Error& error) {
    if (!devices_.empty() && devices_.front().kind != "cpu") throw;
    why_no_libtorch_ = error.what();
    if (devices_.empty()) devices_ = {{"cpu", 0}};
  }
  if (devices_.front().kind != "cpu") return;
  try {
    native_ = load_backend("cpu", {devices_, options.threads});
  } catch (const Error&) {
    // The plain loops are the last resort.
    if (!libtorch_) native_ = std::make_unique<host::HostBackend>(devices_.size());
  }
}

Backend& Backends::choose(bool native) {
  if (native && native_) return *native_;
  if (libtorch_) return *libtorch_;
  throw Error(
      ErrorKind::kUnsupported,
      "it has no PyTorch, so it serves only the C++ library's native devices: ", why_no_libtorch_);
}

}  // namespace teletensor::server
