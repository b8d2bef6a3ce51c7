// A BlockCache is the allocator for a GPU whose runtime has no pool that we can use. It gets each
// block from cudaMalloc, and keeps a freed one for the next request of that size. No event is
// needed, since the next user comes later in the same stream.
#pragma once

#include <limits>
#include <map>
#include <mutex>

#include "shared/backends/gpu/runtime/allocator.h"

namespace teletensor::gpu {

class BlockCache final : public Allocator {
 public:
  explicit BlockCache(cudaStream_t stream) : stream_(stream) {}

  std::uint64_t block_bytes(std::uint64_t size_bytes) const override;
  char* take(std::uint64_t block_bytes) override;
  void give_back(char* block, std::uint64_t block_bytes) noexcept override;
  std::uint64_t reserved_bytes() override;
  std::uint64_t peak_reserved_bytes() override;
  void reset_peak() override;
  void cap(std::uint64_t size_bytes) override;
  void trim() override;

 private:
  char* reuse(std::uint64_t block_bytes);
  bool would_hoard(std::uint64_t more_bytes);

  cudaStream_t stream_;
  std::mutex mutex_;
  std::multimap<std::uint64_t, char*> free_;  // By size.
  std::uint64_t used_bytes_ = 0;
  std::uint64_t most_used_bytes_ = 0;
  std::uint64_t reserved_bytes_ = 0;
  std::uint64_t peak_reserved_bytes_ = 0;
  std::uint64_t cap_bytes_ = std::numeric_limits<std::uint64_t>::max();
};

}  // namespace teletensor::gpu
