#include "shared/backends/gpu/runtime/pool.h"

#include "shared/backends/gpu/gpu_info.h"
#include "shared/backends/gpu/runtime/arena.h"

namespace teletensor::gpu {

Pool::Pool(int gpu, cudaStream_t stream) : gpu_(gpu), allocator_(make_allocator(gpu, stream)) {}

void Pool::cap(std::uint64_t size_bytes) {
  allocator_->cap(size_bytes);
  cap_bytes_ = size_bytes;
}

MemoryUse Pool::use() const {
  const std::uint64_t reserved = allocator_->reserved_bytes();
  return {used_bytes_, reserved, std::max(reserved, allocator_->peak_reserved_bytes())};
}

Pool::Memory Pool::allocate(std::uint64_t size_bytes) {
  if (size_bytes == 0) return {};
  const std::uint64_t block_bytes = allocator_->block_bytes(size_bytes);
  const std::uint64_t used = used_bytes_;
  if (block_bytes > cap_bytes_ - std::min<std::uint64_t>(used, cap_bytes_)) {
    throw Error(ErrorKind::kOutOfMemory, "out of memory on ", kKind, ":", gpu_, ": asked for ",
                format_bytes(size_bytes), " with ", format_bytes(used), " in use, of the ",
                format_bytes(cap_bytes_),
                " that your limit allows for tensors and scratch; free tensors, use a smaller "
                "batch, or ask for a larger --memory");
  }
  const bool possible = size_bytes <= require_gpu(gpu_).memory_bytes;
  char* data = possible ? allocator_->take(block_bytes) : nullptr;
  if (data == nullptr && possible) {
    trim();
    data = allocator_->take(block_bytes);
  }
  if (data == nullptr) {
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    check(cudaMemGetInfo(&free_bytes, &total_bytes), "measure memory");
    throw Error(ErrorKind::kOutOfMemory, "out of memory on ", kKind, ":", gpu_, ": asked for ",
                format_bytes(size_bytes), " with ", format_bytes(used), " in use here and ",
                format_bytes(free_bytes), " of ", format_bytes(total_bytes),
                " free; free tensors, use a smaller batch, or see who else is using the GPU");
  }
  used_bytes_ += block_bytes;
  return Memory(data, {this, block_bytes});
}

void Pool::Return::operator()(char* data) const noexcept {
  if (arena != nullptr) arena->take_back(data);
  if (pool == nullptr) return;
  const OnGpu current(pool->gpu_, std::nothrow);
  pool->allocator_->give_back(data, size_bytes);
  pool->used_bytes_ -= size_bytes;
}

}  // namespace teletensor::gpu
