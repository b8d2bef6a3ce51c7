#include "shared/backends/cuda/driver/nvidia_driver.h"
#include "shared/backends/gpu/vendor.h"

namespace teletensor::gpu {

cudaStream_t default_stream() { return cudaStreamLegacy; }

bool is_sticky(cudaError_t status) {
  switch (status) {
    case cudaErrorAssert:
    case cudaErrorECCUncorrectable:
    case cudaErrorExternalDevice:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
    case cudaErrorMpsClientTerminated:
    case cudaErrorNvlinkUncorrectable:
#if CUDART_VERSION >= 12080
    case cudaErrorContained:
    case cudaErrorTensorMemoryLeak:
#endif
      return true;
    default:
      return false;
  }
}

// What is saved is the context. Going back with cudaSetDevice would make one on GPU 0 for a thread
// that had none. The driver fails only while it is not initialised, when there is none to keep.
std::intptr_t save_current_gpu() noexcept {
  static const auto kGet =
      reinterpret_cast<int (*)(void**)>(nvidia_driver_symbol("cuCtxGetCurrent"));
  void* context = nullptr;
  return kGet(&context) == 0 ? reinterpret_cast<std::intptr_t>(context) : 0;
}

void restore_current_gpu(std::intptr_t saved) noexcept {
  static const auto kSet =
      reinterpret_cast<int (*)(void*)>(nvidia_driver_symbol("cuCtxSetCurrent"));
  kSet(reinterpret_cast<void*>(saved));  // NOLINT(performance-no-int-to-ptr)
}

bool has_full_graphs() { return true; }

}  // namespace teletensor::gpu
