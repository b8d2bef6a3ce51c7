#include "shared/backends/cuda/native_gpu.h"

#include <map>

#include "shared/backends/cuda/libraries/blas.h"
#include "shared/backends/cuda/libraries/dnn_graph.h"

namespace teletensor::cuda {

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

cublasLtHandle_t NativeGpu::blas() {
  if (!blas_) {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "start");
    blas_.reset(handle);
  }
  return blas_.get();
}

cudnnHandle_t NativeGpu::dnn() {
  if (!dnn_) {
    cudnnHandle_t handle = nullptr;
    check(cudnnCreate(&handle), "start");
    dnn_.reset(handle);
  }
  check(cudnnSetStream(dnn_.get(), stream()), "start");
  return dnn_.get();
}

}  // namespace teletensor::cuda
