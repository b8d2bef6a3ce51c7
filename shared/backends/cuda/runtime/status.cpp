#include "shared/backends/cuda/runtime/status.h"

namespace teletensor::cuda {
namespace {

// After these, every call on the context fails until the process ends.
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

[[noreturn]] void throw_failure(std::string_view library, std::string_view doing,
                                std::string_view why, bool out_of_memory) {
  if (!out_of_memory) throw Error(ErrorKind::kRuntime, library, " failed to ", doing, ": ", why);
  throw Error(ErrorKind::kOutOfMemory, "out of memory: ", library, " has no room to ", doing,
              "; free tensors, or see who else is using the GPU");
}

}  // namespace

// The runtime also keeps the status for the next caller who asks, and CUB does ask.
void drop(cudaError_t status) noexcept {
  if (status != cudaSuccess) cudaGetLastError();
}

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  drop(status);
  if (is_sticky(status)) {
    throw Error(ErrorKind::kSessionEnded, "CUDA reported \"", cudaGetErrorString(status),
                "\", after which this process can't use the GPU again",
                status == cudaErrorAssert
                    ? " (a kernel has met a value that it can't take; the CPU will say which)"
                    : "");
  }
  throw_failure("CUDA", doing, cudaGetErrorString(status), status == cudaErrorMemoryAllocation);
}

bool is_ready(cudaError_t status) {
  if (status == cudaErrorNotReady) {
    drop(status);
    return false;
  }
  check(status, "run an op");
  return true;
}

void require_context() {
  const cudaError_t status = cudaStreamQuery(cudaStreamLegacy);
  is_sticky(status) ? check(status, "run an op") : drop(status);
}

void fail(std::string_view library, std::string_view doing, std::string_view why,
          bool out_of_memory) {
  require_context();
  throw_failure(library, doing, why, out_of_memory);
}

}  // namespace teletensor::cuda
