// This allocates memory for tensors and scratch. Large blocks are kept for reuse, because the
// system would hand them out as fresh pages, and faulting those in takes longer than most ops. Any
// thread may use it.
#pragma once

#include <cstdint>
#include <memory>

namespace teletensor::cpu {

// The most that is kept while no tensor uses it.
inline constexpr std::uint64_t kMaxCachedBytes = std::uint64_t{1} << 30;

std::shared_ptr<void> allocate(std::uint64_t size_bytes);

// Frees the blocks that are kept.
void release_cached_blocks();

template <class T>
std::shared_ptr<T[]> allocate_array(std::int64_t count) {
  std::uint64_t size_bytes = 0;
  if (__builtin_mul_overflow(count, sizeof(T), &size_bytes)) throw std::bad_alloc();
  return std::static_pointer_cast<T[]>(allocate(size_bytes));
}

}  // namespace teletensor::cpu
