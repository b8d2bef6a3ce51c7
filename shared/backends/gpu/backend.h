// This is the native backend of a GPU. Each vendor derives its plugin KIND-kernels from it, which
// the small plugin KIND loads.
#pragma once

#include <map>

#include "shared/backends/gpu/runtime/gpu.h"
#include "shared/backends/plugin.h"

namespace teletensor::gpu {

class KernelsPlugin : public Plugin {
 public:
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override;
  Gpu& open_gpu(std::uint32_t index) override;

 private:
  std::mutex mutex_;
  std::map<int, RuntimeGpu> by_index_;
};

}  // namespace teletensor::gpu
