#include "shared/backends/gpu/runtime/block_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace teletensor::gpu {
namespace {

// Drivers hand out whole pages.
constexpr std::uint64_t kSmallPageBytes = 4096;
constexpr std::uint64_t kLargePageBytes = std::uint64_t{2} << 20;
constexpr std::uint64_t kSizesPerDoubling = 16;

// A tensor that grows would otherwise leave a block of every size behind, and fill the GPU.
constexpr std::uint64_t kMostTimesUsed = 4;
constexpr std::uint64_t kAlwaysKeptBytes = std::uint64_t{64} << 20;

}  // namespace

std::uint64_t BlockCache::block_bytes(std::uint64_t size_bytes) const {
  const std::uint64_t unit =
      std::clamp(std::bit_floor(size_bytes) / kSizesPerDoubling, kSmallPageBytes, kLargePageBytes);
  return std::max(size_bytes, (size_bytes + unit - 1) / unit * unit);  // The sum may wrap.
}

char* BlockCache::reuse(std::uint64_t block_bytes) {
  const std::scoped_lock lock(mutex_);
  const auto found = free_.find(block_bytes);
  if (found == free_.end()) return nullptr;
  used_bytes_ += block_bytes;
  most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
  return free_.extract(found).mapped();
}

bool BlockCache::would_hoard(std::uint64_t more_bytes) {
  const std::scoped_lock lock(mutex_);
  const std::uint64_t needed = std::max(most_used_bytes_, used_bytes_ + more_bytes);
  return reserved_bytes_ + more_bytes >
         std::min(cap_bytes_, (kMostTimesUsed * needed) + kAlwaysKeptBytes);
}

char* BlockCache::take(std::uint64_t block_bytes) {
  if (char* const block = reuse(block_bytes)) return block;
  if (would_hoard(block_bytes)) trim();
  void* block = nullptr;
  if (!has_allocated(cudaMalloc(&block, block_bytes))) return nullptr;
  const std::scoped_lock lock(mutex_);
  used_bytes_ += block_bytes;
  reserved_bytes_ += block_bytes;
  most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes_);
  return static_cast<char*>(block);
}

void BlockCache::give_back(char* block, std::uint64_t block_bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  free_.emplace(block_bytes, block);
  used_bytes_ -= block_bytes;
}

std::uint64_t BlockCache::reserved_bytes() {
  const std::scoped_lock lock(mutex_);
  return reserved_bytes_;
}

std::uint64_t BlockCache::peak_reserved_bytes() {
  const std::scoped_lock lock(mutex_);
  return peak_reserved_bytes_;
}

void BlockCache::reset_peak() {
  const std::scoped_lock lock(mutex_);
  peak_reserved_bytes_ = reserved_bytes_;
}

void BlockCache::cap(std::uint64_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  cap_bytes_ = size_bytes;
}

// Other threads may free blocks meanwhile, so it holds no lock while it waits.
void BlockCache::trim() {
  std::unique_lock lock(mutex_);
  const std::multimap<std::uint64_t, char*> blocks = std::exchange(free_, {});
  lock.unlock();
  if (blocks.empty()) return;
  Event(stream_).wait();
  for (const auto& [size_bytes, block] : blocks) {
    check(cudaFree(block), "release memory");
    const std::scoped_lock counting(mutex_);
    reserved_bytes_ -= size_bytes;
  }
}

}  // namespace teletensor::gpu
