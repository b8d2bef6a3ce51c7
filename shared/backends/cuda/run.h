// A Run is one op on its way into a GPU's stream, and what it may borrow until it is all there. The
// GPU is current for as long as this lasts.
#pragma once

#include "shared/backends/cuda/native_gpu.h"
#include "shared/backends/cuda/plan/layouts.h"

namespace teletensor::cuda {

class Run {
 public:
  explicit Run(NativeGpu& gpu) : gpu_(gpu), may_block_(gpu), current_(gpu.index()) {}

  NativeGpu& gpu() const { return gpu_; }
  cudaStream_t stream() const { return gpu_.stream(); }

  void* scratch(std::uint64_t size_bytes);
  template <class T>
  T* scratch_for(Index count) {
    return static_cast<T*>(scratch(checked_multiply(count, sizeof(T))));
  }
  // A contiguous tensor in scratch.
  Array scratch_array(DType dtype, Sizes sizes);

  // A copy in scratch of another GPU's bytes, as its ops so far leave them.
  char* fetch(const CudaGpu& owner, const char* data, std::uint64_t size_bytes);

  // A flag on the GPU, for a kernel that meets a bad value.
  kernels::Fault* fault(ErrorKind kind, std::string message);
  // If the op has a flag, this makes it the call's check.
  void report_fault(std::string_view op, Call& call);
  // Whether all its work is in the one stream, and needs nothing of the host.
  bool is_self_contained() const { return fault_ == nullptr && !has_fetched_; }

 private:
  NativeGpu& gpu_;
  std::shared_lock<Gpu> may_block_;
  OnGpu current_;
  std::vector<Pool::Memory> scratch_;
  std::vector<Shape> shapes_;
  bool has_fetched_ = false;
  kernels::Fault* fault_ = nullptr;
  ErrorKind fault_kind_ = ErrorKind::kRuntime;
  std::string fault_message_;
};

}  // namespace teletensor::cuda
