#include "shared/backends/gpu/runtime/status.h"

#include <tuple>

namespace teletensor::gpu {
namespace {

[[noreturn]] void throw_failure(std::string_view library, std::string_view doing,
                                std::string_view why, bool out_of_memory) {
  if (!out_of_memory) throw Error(ErrorKind::kRuntime, library, " failed to ", doing, ": ", why);
  throw Error(ErrorKind::kOutOfMemory, "out of memory: ", library, " has no room to ", doing,
              "; free tensors, or see who else is using the GPU");
}

}  // namespace

void forget_last_error() noexcept { std::ignore = cudaGetLastError(); }

// The runtime also keeps the status for the next caller who asks, and CUB does ask.
void drop(cudaError_t status) noexcept {
  if (status != cudaSuccess) forget_last_error();
}

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  drop(status);
  if (is_sticky(status)) {
    throw Error(ErrorKind::kSessionEnded, kRuntimeName, " reported \"", cudaGetErrorString(status),
                "\", after which this process can't use the GPU again",
                status == cudaErrorAssert
                    ? " (a kernel has met a value that it can't take; the CPU will say which)"
                    : "");
  }
  throw_failure(kRuntimeName, doing, cudaGetErrorString(status),
                status == cudaErrorMemoryAllocation);
}

bool is_ready(cudaError_t status) {
  if (status == cudaErrorNotReady) {
    drop(status);
    return false;
  }
  check(status, "run an op");
  return true;
}

bool has_allocated(cudaError_t status) {
  status == cudaErrorMemoryAllocation ? drop(status) : check(status, "allocate memory");
  return status == cudaSuccess;
}

void require_context() {
  const cudaError_t status = cudaStreamQuery(default_stream());
  is_sticky(status) ? check(status, "run an op") : drop(status);
}

void fail(std::string_view library, std::string_view doing, std::string_view why,
          bool out_of_memory) {
  require_context();
  throw_failure(library, doing, why, out_of_memory);
}

}  // namespace teletensor::gpu
