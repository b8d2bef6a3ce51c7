#include "shared/backends/libtorch/foreach.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <map>

namespace teletensor::libtorch {
namespace {

using at::Tensor;

void add(const Tensor& tensor, const Tensor& number) { tensor.add_(number); }
void subtract(const Tensor& tensor, const Tensor& number) { tensor.sub_(number); }
void multiply(const Tensor& tensor, const Tensor& number) { tensor.mul_(number); }
void divide(const Tensor& tensor, const Tensor& number) { tensor.div_(number); }

// Kernels for narrower floats use the number at a higher precision, so those are left to PyTorch.
template <auto kApply>
void with_one_number(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::IValue& list = stack->front();
  const c10::IValue& given = stack->back();
  const auto is_float = [](const c10::IValue& each) {
    return each.toTensor().scalar_type() == at::kFloat;
  };
  if (!(given.isDouble() || given.isInt()) || !list.isTensorList() || list.toListRef().empty() ||
      !std::ranges::all_of(list.toListRef(), is_float))
    return op.callBoxed(stack);
  const Tensor number = c10::scalar_to_tensor(given.toScalar()).to(at::kFloat);
  for (const c10::IValue& each : list.toListRef()) kApply(each.toTensor(), number);
  stack->clear();
}

template <auto kApply>
c10::KernelFunction kernel_for() {
  return c10::KernelFunction::makeFromBoxedFunction<with_one_number<kApply>>();
}

}  // namespace

const c10::KernelFunction* find_foreach_kernel(std::string_view name) {
  static const std::map<std::string_view, c10::KernelFunction> kKernels = {
      {"aten::_foreach_add_.Scalar", kernel_for<add>()},
      {"aten::_foreach_sub_.Scalar", kernel_for<subtract>()},
      {"aten::_foreach_mul_.Scalar", kernel_for<multiply>()},
      {"aten::_foreach_div_.Scalar", kernel_for<divide>()}};
  const auto found = kKernels.find(name);
  return found != kKernels.end() ? &found->second : nullptr;
}

}  // namespace teletensor::libtorch
