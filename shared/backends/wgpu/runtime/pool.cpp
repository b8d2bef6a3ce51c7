#include "shared/backends/wgpu/runtime/pool.h"

#include <algorithm>
#include <bit>

namespace teletensor::wgpu {

std::uint64_t Pool::rounded_up(std::uint64_t size_bytes) {
  const std::uint64_t unit = std::max<std::uint64_t>(std::bit_floor(size_bytes) / 4, 256);
  return (size_bytes + unit - 1) / unit * unit;
}

Pool::Lease Pool::reuse(std::uint64_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  const auto found = freed_.find(rounded_up(size_bytes));
  if (found == freed_.end() || found->second.empty()) return nullptr;
  Lease lease(found->second.back().release(), {this});
  found->second.pop_back();
  use_.in_use_bytes += lease->size_bytes;
  return lease;
}

Pool::Lease Pool::create(std::uint64_t size_bytes) {
  const WGPUBufferDescriptor descriptor{.usage = usage_, .size = rounded_up(size_bytes)};
  auto block = std::make_unique<Block>();
  block->buffer.reset(wgpuDeviceCreateBuffer(device_.get(), &descriptor));
  block->size_bytes = descriptor.size;
  device_.check("make a buffer");
  const std::scoped_lock lock(mutex_);
  use_.in_use_bytes += block->size_bytes;
  use_.reserved_bytes += block->size_bytes;
  use_.peak_reserved_bytes = std::max(use_.peak_reserved_bytes, use_.reserved_bytes);
  return {block.release(), {this}};
}

void Pool::give_back(std::unique_ptr<Block> block) {
  const std::scoped_lock lock(mutex_);
  use_.in_use_bytes -= block->size_bytes;
  freed_[block->size_bytes].push_back(std::move(block));
}

void Pool::trim() {
  const std::scoped_lock lock(mutex_);
  freed_.clear();
  use_.reserved_bytes = use_.in_use_bytes;
}

MemoryUse Pool::use() const {
  const std::scoped_lock lock(mutex_);
  return use_;
}

void Pool::reset_peak() {
  const std::scoped_lock lock(mutex_);
  use_.peak_reserved_bytes = use_.reserved_bytes;
}

}  // namespace teletensor::wgpu
