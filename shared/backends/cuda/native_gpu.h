// A NativeGpu is a GPU as the cuda backend uses it: with a stream of its own, a pool, and NVIDIA's
// libraries.
#pragma once

#include <cublasLt.h>
#include <cudnn.h>

#include "shared/backends/cuda/runtime/arena.h"
#include "shared/backends/cuda/runtime/gpu.h"

namespace teletensor::cuda {

class NativeGpu final : public CudaGpu {
 public:
  // There is one of each in a process, so that tensors can move between backends' devices.
  static NativeGpu& open(std::uint32_t index);

  explicit NativeGpu(int index) : CudaGpu(index, make_stream()), pool_(index, stream()) {}

  Pool& pool() { return pool_; }
  // From the pool, unless this thread is recording. The GPU must be current.
  Pool::Memory allocate(std::uint64_t size_bytes) {
    return recording_stream() != nullptr ? arena_->allocate(size_bytes)
                                         : pool_.allocate(size_bytes);
  }
  // Comes before a recording.
  void set_arena(Arena* arena) { arena_ = arena; }

  // The libraries' handles and plans are for one thread at a time. A handle is made on first use,
  // since it takes time and memory. The GPU must be current.
  [[nodiscard]] std::unique_lock<std::mutex> lock_libraries() { return std::unique_lock(mutex_); }
  cublasLtHandle_t blas();
  cudnnHandle_t dnn();

 private:
  Pool pool_;
  Arena* arena_ = nullptr;
  std::mutex mutex_;
  Owned<cublasLtHandle_t, cublasLtDestroy> blas_;
  Owned<cudnnHandle_t, cudnnDestroy> dnn_;
};

}  // namespace teletensor::cuda
