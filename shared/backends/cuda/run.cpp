#include "shared/backends/cuda/run.h"

namespace teletensor::cuda {

void* Run::scratch(std::uint64_t size_bytes) {
  return scratch_.emplace_back(gpu_.pool().allocate(size_bytes)).get();
}

Array Run::scratch_array(DType dtype, Sizes sizes) {
  void* const data = scratch(checked_multiply(count_elements(sizes), info(dtype).size_bytes));
  const Sizes kept = shapes_.emplace_back(sizes.begin(), sizes.end());
  return {data, dtype, kept, shapes_.emplace_back(contiguous_strides(kept))};
}

char* Run::fetch(const CudaGpu& owner, const char* data, std::uint64_t size_bytes) {
  auto* const copy = static_cast<char*>(scratch(size_bytes));
  owner.mark().hold(stream());
  check(cudaMemcpyPeerAsync(copy, gpu_.index(), data, owner.index(), size_bytes, stream()),
        "copy between GPUs");
  // Its next op may overwrite or free the bytes.
  const Event copied(stream());
  const OnGpu there(owner.index());
  copied.hold(owner.stream());
  return copy;
}

kernels::Fault* Run::fault(ErrorKind kind, std::string message) {
  fault_kind_ = kind;
  fault_message_ = std::move(message);
  fault_ = scratch_for<kernels::Fault>(1);
  check(cudaMemsetAsync(fault_, 0, sizeof(kernels::Fault), stream()), "clear a flag");
  return fault_;
}

void Run::throw_fault(std::string_view op) {
  if (fault_ == nullptr) return;
  kernels::Fault found;
  gpu_.read(reinterpret_cast<const char*>(fault_), {reinterpret_cast<char*>(&found), sizeof found});
  if (found.raised != 0) throw Error(fault_kind_, op, ": ", fault_message_, " ", found.value);
}

}  // namespace teletensor::cuda
