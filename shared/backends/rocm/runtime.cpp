#include "shared/backends/gpu/runtime/block_cache.h"

namespace teletensor::gpu {

cudaStream_t default_stream() { return nullptr; }

// Most faults of a kernel end the process instead.
bool is_sticky(cudaError_t status) {
  return status == hipErrorAssert || status == hipErrorECCNotCorrectable ||
         status == hipErrorIllegalAddress || status == hipErrorLaunchFailure ||
         status == hipErrorLaunchTimeOut;
}

// A thread starts on GPU 0, and choosing a GPU takes none of its memory.
std::intptr_t save_current_gpu() noexcept {
  int index = 0;
  drop(hipGetDevice(&index));
  return index;
}

void restore_current_gpu(std::intptr_t saved) noexcept { drop(hipSetDevice(int(saved))); }

// Before 6.2 HIP frees a running graph's memory. 6.4 can't tell where a captured copy goes, and 7.0
// may leave a captured fill undone.
bool has_full_graphs() {
  constexpr int kFirstGoodVersion = 7'02'00000;
  int version = 0;
  check(hipRuntimeGetVersion(&version), "tell its version");
  return version >= kFirstGoodVersion;
}

// HIP's own pools are in beta. They give a small request a freed block of any size, which would
// defeat a user's limit, and some releases corrupt or fail their allocations.
std::unique_ptr<Allocator> make_allocator(int /*gpu*/, cudaStream_t stream) {
  return std::make_unique<BlockCache>(stream);
}

}  // namespace teletensor::gpu
