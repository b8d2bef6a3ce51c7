// A Pool hands out a GPU's memory and takes it back in the order of one stream, so that neither
// waits for the GPU. Any thread may use it.
#pragma once

#include <atomic>
#include <limits>

#include "shared/backends/backend.h"
#include "shared/backends/gpu/runtime/allocator.h"

namespace teletensor::gpu {

class Arena;

class Pool {
 public:
  struct Return {
    void operator()(char* data) const noexcept;

    Pool* pool = nullptr;  // With neither this nor an arena, the memory is someone else's.
    std::uint64_t size_bytes = 0;
    Arena* arena = nullptr;
  };
  // Aligned to 256 bytes. The stream's work so far may go on using it after it is destroyed.
  using Memory = std::unique_ptr<char, Return>;

  // The GPU must be current, here and for each method.
  Pool(int gpu, cudaStream_t stream);

  // Null for no bytes.
  Memory allocate(std::uint64_t size_bytes);
  // Bounds what is in use, and what it keeps of freed memory.
  void cap(std::uint64_t size_bytes);
  MemoryUse use() const;
  // As in Allocator.
  void reset_peak() { allocator_->reset_peak(); }
  void trim() { allocator_->trim(); }
  void open_to(int other_gpu) { allocator_->open_to(other_gpu); }

 private:
  int gpu_;
  std::unique_ptr<Allocator> allocator_;
  std::atomic<std::uint64_t> used_bytes_ = 0;
  std::atomic<std::uint64_t> cap_bytes_ = std::numeric_limits<std::uint64_t>::max();
};

}  // namespace teletensor::gpu
