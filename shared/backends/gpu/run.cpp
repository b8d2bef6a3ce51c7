#include "shared/backends/gpu/run.h"

namespace teletensor::gpu {

void* Run::scratch(std::uint64_t size_bytes) {
  return scratch_.emplace_back(gpu_.allocate(size_bytes)).get();
}

Array Run::scratch_array(DType dtype, Sizes sizes) {
  void* const data = scratch(checked_multiply(count_elements(sizes), info(dtype).size_bytes));
  const Sizes kept = shapes_.emplace_back(sizes.begin(), sizes.end());
  return {data, dtype, kept, shapes_.emplace_back(contiguous_strides(kept))};
}

char* Run::fetch(const RuntimeGpu& owner, const char* data, std::uint64_t size_bytes) {
  auto* const copy = static_cast<char*>(scratch(size_bytes));
  keep_out_of_graphs();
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
  keep_out_of_graphs();
  fault_kind_ = kind;
  fault_message_ = std::move(message);
  fault_ = scratch_for<kernels::Fault>(1);
  check(cudaMemsetAsync(fault_, 0, sizeof(kernels::Fault), stream()), "clear a flag");
  return fault_;
}

void Run::report_fault(std::string_view op, Call& call) {
  if (fault_ == nullptr) return;
  static_assert(sizeof(kernels::Fault) <= Readback::kMaxBytes);
  const std::shared_ptr<Readback> flag =
      gpu_.read_soon(reinterpret_cast<const char*>(fault_), sizeof(kernels::Fault));
  call.add_check([flag, op, kind = fault_kind_, message = std::move(fault_message_)] {
    kernels::Fault found;
    flag->bytes().copy(reinterpret_cast<char*>(&found), sizeof found);
    if (found.raised != 0) throw Error(kind, op, ": ", message, " ", found.value);
  });
}

}  // namespace teletensor::gpu
