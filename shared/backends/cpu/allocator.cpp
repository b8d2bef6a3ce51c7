#include "shared/backends/cpu/allocator.h"

#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>

#include "shared/backends/host/host_backend.h"

namespace teletensor::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::uint64_t kSmallestCachedBytes = UINT64_MAX;  // Rounding up would hide overruns.
#else
constexpr std::uint64_t kSmallestCachedBytes = std::uint64_t{64} << 10;
#endif
constexpr std::uint64_t kHugePageBytes = std::uint64_t{2} << 20;

// Eight sizes for each doubling, so that shapes which grow slowly find their blocks again.
std::uint64_t rounded_up(std::uint64_t size_bytes) {
  const std::uint64_t step = std::bit_floor(size_bytes) / 8;
  return (size_bytes + step - 1) / step * step;
}

void* fresh_block(std::uint64_t size_bytes) {
#ifdef MADV_HUGEPAGE
  void* data = nullptr;
  if (size_bytes >= kHugePageBytes && posix_memalign(&data, kHugePageBytes, size_bytes) == 0) {
    madvise(data, size_bytes, MADV_HUGEPAGE);
    return data;
  }
#endif
  return host::allocate_aligned(size_bytes);
}

class Cache {
 public:
  // The block of that size that was used last, which is likeliest to be in the processor's cache.
  void* take(std::uint64_t size_bytes) {
    const std::scoped_lock lock(mutex_);
    const auto [first, end] = by_size_.equal_range(size_bytes);
    return first == end ? nullptr : remove(std::prev(end));
  }

  void give(void* data, std::uint64_t size_bytes) {
    const std::scoped_lock lock(mutex_);
    by_size_.emplace(size_bytes, by_age_.insert(by_age_.end(), {data, size_bytes}));
    total_bytes_ += size_bytes;
    trim(kMaxCachedBytes);
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    trim(0);
  }

 private:
  struct Block {
    void* data;
    std::uint64_t size_bytes;
  };
  // Blocks of one size are in the order of their age here too.
  using BySize = std::multimap<std::uint64_t, std::list<Block>::iterator>;

  void* remove(BySize::iterator entry) {
    void* const data = entry->second->data;
    total_bytes_ -= entry->first;
    by_age_.erase(entry->second);
    by_size_.erase(entry);
    return data;
  }

  void trim(std::uint64_t limit_bytes) {
    while (total_bytes_ > limit_bytes)
      std::free(remove(by_size_.lower_bound(by_age_.front().size_bytes)));
  }

  std::mutex mutex_;
  std::list<Block> by_age_;
  BySize by_size_;
  std::uint64_t total_bytes_ = 0;
};

// Never destroyed: a tensor may outlive any static object.
Cache& cache() {
  static Cache& shared = *new Cache;
  return shared;
}

}  // namespace

void release_cached_blocks() { cache().clear(); }

std::shared_ptr<void> allocate(std::uint64_t size_bytes) {
  if (size_bytes < kSmallestCachedBytes) return {host::allocate_aligned(size_bytes), std::free};
  const bool cacheable = size_bytes <= kMaxCachedBytes / 2;
  if (cacheable) size_bytes = rounded_up(size_bytes);
  void* data = cacheable ? cache().take(size_bytes) : nullptr;
  try {
    if (data == nullptr) data = fresh_block(size_bytes);
  } catch (const Error&) {
    cache().clear();
    data = fresh_block(size_bytes);
  }
  if (!cacheable) return {data, std::free};
  return {data, [size_bytes](void* block) { cache().give(block, size_bytes); }};
}

}  // namespace teletensor::cpu
