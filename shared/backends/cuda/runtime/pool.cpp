#include "shared/backends/cuda/runtime/pool.h"

#include "shared/backends/cuda/driver/nvidia_driver.h"
#include "shared/backends/cuda/runtime/arena.h"

namespace teletensor::cuda {

Pool::Pool(int gpu, cudaStream_t stream) : gpu_(gpu), stream_(stream) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = gpu;
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "make a memory pool");
  pool_.reset(pool);
  // By default a pool gives all its freed memory back at every wait.
  cap(std::numeric_limits<std::uint64_t>::max());
}

void Pool::cap(std::uint64_t size_bytes) {
  check(cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolAttrReleaseThreshold, &size_bytes),
        "size a memory pool");
  cap_bytes_ = size_bytes;
}

MemoryUse Pool::use() const {
  const auto measure = [this](cudaMemPoolAttr attribute) {
    std::uint64_t size_bytes = 0;
    check(cudaMemPoolGetAttribute(pool_.get(), attribute, &size_bytes), "measure memory");
    return size_bytes;
  };
  const std::uint64_t reserved = measure(cudaMemPoolAttrReservedMemCurrent);
  return {used_bytes_, reserved, std::max(reserved, measure(cudaMemPoolAttrReservedMemHigh))};
}

void Pool::reset_peak() {
  std::uint64_t zero = 0;
  check(cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolAttrReservedMemHigh, &zero),
        "reset a memory pool's peak");
}

// Memory goes back to the driver only once the host has seen that its free has run.
void Pool::trim() {
  Event(stream_).wait();
  check(cudaMemPoolTrimTo(pool_.get(), 0), "release memory");
}

// Without access a copy still works, by way of the host. A GPU can have only so many peers.
void Pool::open_to(int other_gpu) {
  int connected = 0;
  check(cudaDeviceCanAccessPeer(&connected, other_gpu, gpu_), "ask how two GPUs are connected");
  if (connected == 0) return;
  cudaMemAccessDesc access{};
  access.location.type = cudaMemLocationTypeDevice;
  access.location.id = other_gpu;
  access.flags = cudaMemAccessFlagsProtReadWrite;
  drop(cudaMemPoolSetAccess(pool_.get(), &access, 1));
}

// Null if the GPU has no room.
char* Pool::take(std::uint64_t size_bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMallocFromPoolAsync(&data, size_bytes, pool_.get(), stream_);
  if (status == cudaErrorMemoryAllocation) {
    drop(status);
    return nullptr;
  }
  check(status, "allocate memory");
  return static_cast<char*>(data);
}

Pool::Memory Pool::allocate(std::uint64_t size_bytes) {
  if (size_bytes == 0) return {};
  const std::uint64_t used = used_bytes_;
  if (size_bytes > cap_bytes_ - std::min<std::uint64_t>(used, cap_bytes_)) {
    throw Error(ErrorKind::kOutOfMemory, "out of memory on cuda:", gpu_, ": asked for ",
                format_bytes(size_bytes), " with ", format_bytes(used), " in use, of the ",
                format_bytes(cap_bytes_),
                " that your limit allows for tensors and scratch; free tensors, use a smaller "
                "batch, or ask for a larger --memory");
  }
  const bool possible = size_bytes <= require_gpu(gpu_).memory_bytes;
  char* data = possible ? take(size_bytes) : nullptr;
  if (data == nullptr && possible) {
    trim();
    data = take(size_bytes);
  }
  if (data == nullptr) {
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    check(cudaMemGetInfo(&free_bytes, &total_bytes), "measure memory");
    throw Error(ErrorKind::kOutOfMemory, "out of memory on cuda:", gpu_, ": asked for ",
                format_bytes(size_bytes), " with ", format_bytes(used), " in use here and ",
                format_bytes(free_bytes), " of ", format_bytes(total_bytes),
                " free; free tensors, use a smaller batch, or see who else is using the GPU");
  }
  used_bytes_ += size_bytes;
  return Memory(data, {this, size_bytes});
}

void Pool::Return::operator()(char* data) const noexcept {
  if (arena != nullptr) arena->take_back(data);
  if (pool == nullptr) return;
  const OnGpu current(pool->gpu_, std::nothrow);
  drop(cudaFreeAsync(data, pool->stream_));
  pool->used_bytes_ -= size_bytes;
}

}  // namespace teletensor::cuda
