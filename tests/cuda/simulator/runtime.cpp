// What only CUDA's runtime has: contexts, and the memory pools that we use.

#include <cuda.h>

#include <array>
#include <cstring>
#include <map>

#include "tests/gpu/simulator/machine.h"

namespace teletensor::simulator {
namespace {

std::array<char, 64> contexts{};  // Only their addresses matter.

// The pool and the size of each allocation that has a pool.
auto& pooled() {
  static auto& own = *new std::map<const void*, std::pair<cudaMemPool_t, std::size_t>>;
  return own;
}

}  // namespace

int current_gpu() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  require(context != nullptr, "a GPU must be current");
  return int(reinterpret_cast<char*>(context) - contexts.data());
}

int warp_size() { return 32; }
bool has_full_graphs() { return true; }

bool is_default(Stream stream) {
  require(stream != nullptr, "the stream must be named");
  return stream == cudaStreamLegacy;
}

}  // namespace teletensor::simulator

using namespace teletensor::simulator;

// NOLINTBEGIN(readability-*): the names are NVIDIA's

// It keeps all that is freed until it is trimmed.
struct CUmemPoolHandle_st {
  int gpu = 0;
  std::uint64_t used_bytes = 0;
  std::uint64_t reserved_bytes = 0;
  std::uint64_t peak_reserved_bytes = 0;
};

extern "C" {

cudaError_t cudaSetDevice(int gpu) {
  cuCtxSetCurrent(reinterpret_cast<CUcontext>(&contexts.at(gpu)));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int gpu, int peer) {
  *can = gpu / 2 == peer / 2 ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, std::size_t size_bytes, unsigned /*flags*/) {
  return allocate(data, kPinned, size_bytes);
}

cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  int has_pools = 0;
  cuDeviceGetAttribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 0);
  if (has_pools == 0) return cudaErrorNotSupported;
  *pool = new CUmemPoolHandle_st{properties->location.id};
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  delete pool;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  const auto held = lock();
  if (attribute != cudaMemPoolAttrReservedMemHigh) return cudaSuccess;
  require(*static_cast<std::uint64_t*>(value) == 0, "a pool's peak can only be set to zero");
  pool->peak_reserved_bytes = 0;
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  const auto held = lock();
  *static_cast<std::uint64_t*>(value) = attribute == cudaMemPoolAttrReservedMemHigh
                                            ? pool->peak_reserved_bytes
                                            : pool->reserved_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, std::size_t) {
  const auto held = lock();
  pool->reserved_bytes = pool->used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* access, std::size_t) {
  require(pool->gpu / 2 == access->location.id / 2, "only connected GPUs may have access");
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t size_bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  note_blocking_call();
  const auto held = lock();
  require(!is_captured(stream), "a graph must not own memory");
  if (const cudaError_t status = allocate(data, pool->gpu, size_bytes)) return status;
  pooled()[*data] = {pool, size_bytes};
  pool->used_bytes += size_bytes;
  pool->reserved_bytes = std::max(pool->reserved_bytes, pool->used_bytes);
  pool->peak_reserved_bytes = std::max(pool->peak_reserved_bytes, pool->reserved_bytes);
  return enqueue(stream, [start = *data, size_bytes] { std::memset(start, 0xff, size_bytes); });
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const auto held = lock();
  require(!is_captured(stream), "a graph must not free memory");
  const auto [pool, size_bytes] = pooled().extract(data).mapped();
  pool->used_bytes -= size_bytes;
  return enqueue(stream, retire(data));
}
}
// NOLINTEND(readability-*)
