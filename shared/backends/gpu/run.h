// A Run is one op on its way into a GPU's stream, and what it may borrow until it is all there. The
// GPU is current for as long as this lasts.
#pragma once

#include "shared/backends/gpu/native_gpu.h"
#include "shared/backends/gpu/plan/matrices.h"

namespace teletensor::gpu {

class Run {
 public:
  explicit Run(NativeGpu& gpu) : gpu_(gpu), may_block_(gpu), current_(gpu.index()) {}

  NativeGpu& gpu() const { return gpu_; }
  cudaStream_t stream() const { return gpu_.stream(); }
  int warp_size() const { return gpu_.warp_size(); }

  void* scratch(std::uint64_t size_bytes);
  template <class T>
  T* scratch_for(Index count) {
    return static_cast<T*>(scratch(checked_multiply(count, sizeof(T))));
  }
  // A contiguous tensor in scratch.
  Array scratch_array(DType dtype, Sizes sizes);

  // A copy in scratch of another GPU's bytes, as its ops so far leave them.
  char* fetch(const RuntimeGpu& owner, const char* data, std::uint64_t size_bytes);

  // A flag on the GPU, for a kernel that meets a bad value.
  kernels::Fault* fault(ErrorKind kind, std::string message);
  // If the op has a flag, this makes it the call's check.
  void report_fault(std::string_view op, Call& call);
  // For work that a graph can't repeat.
  void keep_out_of_graphs() { suits_graphs_ = false; }
  bool suits_graphs() const { return suits_graphs_; }

 private:
  NativeGpu& gpu_;
  std::shared_lock<Gpu> may_block_;
  OnGpu current_;
  std::vector<Pool::Memory> scratch_;
  std::vector<Shape> shapes_;
  bool suits_graphs_ = true;
  kernels::Fault* fault_ = nullptr;
  ErrorKind fault_kind_ = ErrorKind::kRuntime;
  std::string fault_message_;
};

}  // namespace teletensor::gpu
