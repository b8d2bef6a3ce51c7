// The shared kernels, compiled as loops.

#include <cstdlib>

#include "shared/backends/host/host_backend.h"
#include "shared/kernels/table.h"

namespace teletensor::host {
namespace {

class LoopLaunch {
 public:
  explicit LoopLaunch(Divide divide) : divide_(divide) {}

  template <int N, class Body>
  void operator()(const kernels::Walk<N>& walk, Index cost, const Body& body) const {
    divide_(walk.count, cost, [&](Index begin, Index end) {
      const Body own = body;  // No store can alias a copy, so its fields stay in registers.
      walk.points(begin, end, own);
    });
  }

  void* scratch(std::uint64_t size_bytes) {
    return scratch_.emplace_back(allocate_aligned(size_bytes), std::free).get();
  }

  kernels::Fault* fault(ErrorKind kind, std::string message) {
    fault_kind_ = kind;
    fault_message_ = std::move(message);
    return &fault_;
  }

  void throw_fault(std::string_view op) const {
    if (fault_.raised != 0) throw Error(fault_kind_, op, ": ", fault_message_, " ", fault_.value);
  }

 private:
  Divide divide_;
  std::vector<std::shared_ptr<void>> scratch_;
  kernels::Fault fault_;
  ErrorKind fault_kind_ = ErrorKind::kRuntime;
  std::string fault_message_;
};

}  // namespace

void run_shared_kernel(const ops::CheckedCall& call, const Frame& frame, Divide divide) {
  LoopLaunch launch(divide);
  kernels::run(call, frame, launch);
  launch.throw_fault(call.info().name);
}

}  // namespace teletensor::host
