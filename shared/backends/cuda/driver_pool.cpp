// The allocator on NVIDIA's GPUs is the driver's stream-ordered pool, where there is one.

#include <limits>

#include "shared/backends/gpu/gpu_info.h"
#include "shared/backends/gpu/runtime/block_cache.h"

namespace teletensor::gpu {
namespace {

class DriverPool final : public Allocator {
 public:
  DriverPool(int gpu, cudaStream_t stream) : gpu_(gpu), stream_(stream) {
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

  char* take(std::uint64_t block_bytes) override {
    void* block = nullptr;
    const cudaError_t status = cudaMallocFromPoolAsync(&block, block_bytes, pool_.get(), stream_);
    return has_allocated(status) ? static_cast<char*>(block) : nullptr;
  }

  void give_back(char* block, std::uint64_t /*block_bytes*/) noexcept override {
    drop(cudaFreeAsync(block, stream_));
  }

  std::uint64_t reserved_bytes() override { return get(cudaMemPoolAttrReservedMemCurrent); }
  std::uint64_t peak_reserved_bytes() override { return get(cudaMemPoolAttrReservedMemHigh); }
  void reset_peak() override { set(cudaMemPoolAttrReservedMemHigh, 0); }
  void cap(std::uint64_t size_bytes) override { set(cudaMemPoolAttrReleaseThreshold, size_bytes); }

  // Memory goes back to the driver only once the host has seen that its free has run.
  void trim() override {
    Event(stream_).wait();
    check(cudaMemPoolTrimTo(pool_.get(), 0), "release memory");
  }

  // Without access a copy still works, by way of the host. A GPU can have only so many peers.
  void open_to(int other_gpu) override {
    int connected = 0;
    check(cudaDeviceCanAccessPeer(&connected, other_gpu, gpu_), "ask how two GPUs are connected");
    if (connected == 0) return;
    cudaMemAccessDesc access{};
    access.location.type = cudaMemLocationTypeDevice;
    access.location.id = other_gpu;
    access.flags = cudaMemAccessFlagsProtReadWrite;
    drop(cudaMemPoolSetAccess(pool_.get(), &access, 1));
  }

 private:
  std::uint64_t get(cudaMemPoolAttr attribute) const {
    std::uint64_t size_bytes = 0;
    check(cudaMemPoolGetAttribute(pool_.get(), attribute, &size_bytes), "measure memory");
    return size_bytes;
  }

  void set(cudaMemPoolAttr attribute, std::uint64_t size_bytes) const {
    check(cudaMemPoolSetAttribute(pool_.get(), attribute, &size_bytes), "set up a memory pool");
  }

  int gpu_;
  cudaStream_t stream_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
};

}  // namespace

// Some virtual GPUs have no pools.
std::unique_ptr<Allocator> make_allocator(int gpu, cudaStream_t stream) {
  if (require_gpu(gpu).has_memory_pools) return std::make_unique<DriverPool>(gpu, stream);
  return std::make_unique<BlockCache>(stream);
}

}  // namespace teletensor::gpu
