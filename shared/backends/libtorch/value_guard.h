// This keeps bad values, such as an index out of range, from ATen's kernels. On a GPU those kernels
// assert, which ruins the context and every tensor in it. On a CPU they throw, but may have updated
// half of their target by then.
//
// The guard never waits for the device. It has the device measure the values, and meanwhile gives
// the kernel harmless ones in their place. Whatever the kernel then writes to an existing tensor is
// put back, on the device, if the values were bad. The verdict becomes the call's Check.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include "shared/backends/libtorch/kernel.h"
#include "shared/base/error.h"

namespace teletensor::libtorch {

// For one run of one op, whose arguments are the whole stack.
class ValueGuard {
 public:
  // The buffers behind the op's tensors.
  using Sources = c10::SmallVector<std::pair<at::Tensor, TorchBuffer*>, 4>;

  struct Bounds {
    double lowest = 0;
    double highest = 0;
    std::optional<std::int64_t> ignored;  // A value that is allowed wherever it lies.
  };
  using Complaint = std::function<Error(const at::Scalar& bad_value)>;

  // Which axes of an in-place op's target the values are indices into. With none, they may affect
  // all of it.
  struct Axes {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  ValueGuard(const c10::FunctionSchema& schema, torch::jit::Stack& stack, const Sources& sources,
             Gpu* gpu);

  bool has(std::string_view name) const { return schema_.argumentIndexWithName(name).has_value(); }
  c10::IValue& argument(std::string_view name);
  const at::Tensor& tensor(std::string_view name) { return argument(name).toTensor(); }

  // Requires every value to be within the bounds. It returns a tensor for the kernel to use.
  at::Tensor within(const at::Tensor& values, const Bounds& bounds, Complaint complaint,
                    Axes axes = {0, 0});
  // Requires all of a bool tensor to be true. The caller finds the kernel harmless values, and says
  // whether the kernel may still write to its targets with those.
  void require(const at::Tensor& conditions, Error error, bool may_write = true);

  // After the kernel. It returns null if there is nothing left to find out.
  Check finish();

 private:
  struct Requirement {
    void verify() const;

    std::shared_ptr<ValueRange> range;
    Bounds bounds;
    Complaint complaint;
  };

  struct Backup {
    at::Tensor place;
    at::Tensor values;
    at::Tensor is_needed;
  };

  KnownRange* known_range_of(const at::Tensor& values) const;
  void back_up(const at::Tensor& is_bad, Axes axes);

  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
  const Sources& sources_;
  Gpu* gpu_;
  bool is_in_place_ = false;
  std::vector<at::Tensor> targets_;
  std::vector<Requirement> requirements_;
  std::vector<Backup> backups_;
};

// States an op's requirements, and puts the harmless values on its stack.
using ValueRule = void (*)(ValueGuard&);

// Null for an op whose kernels take any values.
ValueRule find_value_rule(const c10::FunctionSchema& schema);

}  // namespace teletensor::libtorch
