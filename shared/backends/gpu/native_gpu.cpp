#include "shared/backends/gpu/native_gpu.h"

#include <map>

namespace teletensor::gpu {

NativeGpu& NativeGpu::open(std::uint32_t index) {
  struct Registry {
    std::mutex mutex;
    std::map<int, NativeGpu> by_index;
  };
  static Registry& registry = *new Registry;  // A tensor may outlive any static object.
  const std::scoped_lock lock(registry.mutex);
  BlockingCalls calls;
  const std::shared_lock may_block(calls);
  const OnGpu current(index);
  const auto [found, is_new] = registry.by_index.try_emplace(index, index);
  NativeGpu& gpu = found->second;
  for (auto& [other_index, other] : registry.by_index) {
    if (!is_new || &other == &gpu) continue;
    gpu.pool().open_to(other_index);
    other.pool().open_to(index);
  }
  return gpu;
}

}  // namespace teletensor::gpu
