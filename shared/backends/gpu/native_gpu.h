// A NativeGpu is a GPU as the native backend uses it: with a stream of its own, a pool, and the
// vendor's libraries.
#pragma once

#include "shared/backends/gpu/gpu_info.h"
#include "shared/backends/gpu/libraries/libraries.h"
#include "shared/backends/gpu/runtime/arena.h"
#include "shared/backends/gpu/runtime/gpu.h"

namespace teletensor::gpu {

class NativeGpu final : public RuntimeGpu {
 public:
  // There is one of each in a process, so that tensors can move between backends' devices.
  static NativeGpu& open(std::uint32_t index);

  explicit NativeGpu(int index) : RuntimeGpu(index, make_stream()), pool_(index, stream()) {}

  int warp_size() const { return warp_size_; }
  Pool& pool() { return pool_; }
  // From the pool, unless this thread is recording. The GPU must be current.
  Pool::Memory allocate(std::uint64_t size_bytes) {
    return recording_stream() != nullptr ? arena_->allocate(size_bytes)
                                         : pool_.allocate(size_bytes);
  }
  // Comes before a recording.
  void set_arena(Arena* arena) { arena_ = arena; }

  // The libraries' handles and plans are for one thread at a time.
  [[nodiscard]] std::unique_lock<std::mutex> lock_libraries() { return std::unique_lock(mutex_); }
  Libraries& libraries() { return *libraries_; }

 private:
  int warp_size_ = require_gpu(index()).warp_size;
  Pool pool_;
  Arena* arena_ = nullptr;
  std::mutex mutex_;
  std::unique_ptr<Libraries> libraries_ = Libraries::make();
};

}  // namespace teletensor::gpu
