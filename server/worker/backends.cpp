#include "server/worker/backends.h"

#include <algorithm>
#include <cstdlib>

#include "shared/backends/host/host_backend.h"
#include "shared/backends/nvidia_driver.h"

namespace teletensor::server {
namespace {

// The operator's own values stand.
void configure_gpu_libraries() {
  // NCCL works only within this host, and its sockets have no TLS.
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_RAS_ENABLE", "0", 0);
  // So GPUs that can't reach each other say so as they join, while there is still a way round.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  // Or cuBLAS may not repeat its results for a client that asks for that.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
}

}  // namespace

Backends::Backends(const BackendOptions& options) try {
  configure_gpu_libraries();
  devices_ = choose_devices(options.devices);
  const BackendOptions chosen{devices_, options.threads};
  const std::string& kind = devices_.front().kind;
  // First, so that the process gets the builds of NVIDIA's libraries that PyTorch expects.
  try {
    load_backend("libtorch", chosen);
  } catch (const Error& error) {
    // A PyTorch that was built for GPUs is meant to work on them.
    if (kind != "cpu" && TELETENSOR_TORCH_CUDA != 0) throw;
    why_no_libtorch_ = error.what();
  }
  try {
    load_backend(kind, chosen);
    native_ = kind;
  } catch (const Error&) {
    if (kind == "cpu") return;
    // LibTorch can stand in on a GPU that lacks memory pools. Any other fault must be mended.
    const auto has_pools = [](const DeviceName& gpu) {
      return require_gpu(gpu.index).has_memory_pools;
    };
    if (!why_no_libtorch_.empty() || std::ranges::all_of(devices_, has_pools)) throw;
  }
} catch (const Error& error) {
  throw Error(error.kind(), error.what(),
              options.devices.empty() ? ". To serve the CPU instead, pass --devices cpu:1" : "");
}

std::unique_ptr<Backend> Backends::make(bool native, const BackendOptions& options) const {
  if (native && !native_.empty()) return load_backend(native_, options);
  if (why_no_libtorch_.empty()) return load_backend("libtorch", options);
  // The plain loops are the last resort.
  if (native) return std::make_unique<host::HostBackend>(options.devices.size());
  throw Error(
      ErrorKind::kUnsupported,
      "it has no PyTorch, so it serves only the C++ library's native devices: ", why_no_libtorch_);
}

}  // namespace teletensor::server
