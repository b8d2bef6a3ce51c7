#include "shared/backends/gpu/runtime/arena.h"

namespace teletensor::gpu {

// A block is lent whole, but not if that would waste more than half of it.
Pool::Memory Arena::allocate(std::uint64_t size_bytes) {
  if (size_bytes == 0) return {};
  auto block = free_.lower_bound(size_bytes);
  if (block == free_.end() || block->first / 2 > size_bytes)
    block = free_.emplace(size_bytes, pool_.allocate(size_bytes));
  char* const data = block->second.get();
  lent_.emplace(data, free_.extract(block));
  return Pool::Memory(data, {.arena = this});
}

void Arena::take_back(char* data) noexcept {
  free_.insert(std::move(lent_.extract(data).mapped()));
}

}  // namespace teletensor::gpu
