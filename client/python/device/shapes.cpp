#include "client/python/device/shapes.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include "client/python/device/python.h"
#include "client/python/device/registered_kernels.h"
#include "client/python/device/shape_corrections.h"
#include "client/python/device/shape_rules.h"
#include "client/python/device/unobserved.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::device {
namespace {

c10::IValue to_meta(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_privateuseone()) {
    const at::Tensor& tensor = value.toTensor();
    return at::Tensor(
        at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) list.push_back(to_meta(element));
    return list;
  }
  if (value.isDevice()) return c10::Device(at::kMeta);
  return value.isGenerator() ? c10::IValue() : value;
}

void add_outputs(const c10::IValue& value, Plan& plan) {
  if (value.isList()) {
    plan.list_lengths.push_back(value.toListRef().size());
    for (const c10::IValue& element : value.toListRef()) add_outputs(element, plan);
  } else if (value.isTensor() && value.toTensor().defined()) {
    plan.outputs.emplace_back(libtorch::result_layout(value.toTensor()));
  } else {
    plan.outputs.emplace_back();
  }
}

// An elementwise kernel that resizes its `out` lays that out as the inputs are. PyTorch's shape
// functions in Python make it contiguous.
at::Tensor in_order_of_inputs(const Op& op, const torch::jit::Stack& arguments,
                              const at::Tensor& out) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).check_all_same_device(false).set_check_mem_overlap(false);
  config.declare_static_dtype_and_device(out.scalar_type(), at::kMeta)
      .add_owned_output(at::Tensor());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].is_out) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& input) {
      if (input.is_meta()) config.add_owned_const_input(input);
    });
  }
  const at::Tensor ordered = config.build().output();
  return ordered.sizes() == out.sizes() ? ordered : out;
}

Plan run_on_meta(const Op& op, Arguments arguments) {
  const Unobserved unobserved;
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments) stack.push_back(to_meta(argument));
  const std::vector<at::Tensor> after = written_tensors(op, stack);
  const c10::DispatchKeySet meta(c10::DispatchKey::Meta);
  // `import torch` registers Python shape functions over ATen's C++ ones, which are a hundred times
  // faster and are the very code that the real kernels run.
  const c10::KernelFunction* const kernel =
      find_oldest_compiled_kernel(op.handle, c10::DispatchKey::Meta);
  const bool loses_order = kernel == nullptr && op.has_out && op.is_elementwise;
  const torch::jit::Stack inputs = loses_order ? stack : torch::jit::Stack();
  if (kernel != nullptr) {
    kernel->callBoxed(op.handle, meta, &stack);
  } else {
    op.handle.redispatchBoxed(meta, &stack);
  }

  Plan plan;
  const std::vector<at::Tensor> before = written_tensors(op, arguments);
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (before[i].sizes() == after[i].sizes()) continue;
    plan.resizes.emplace_back(
        i,
        libtorch::result_layout(loses_order ? in_order_of_inputs(op, inputs, after[i]) : after[i]));
  }
  for (std::size_t i = 0; i < op.returned_parameters.size(); ++i) {
    if (!op.returned_parameters[i]) add_outputs(stack.at(i), plan);
  }
  return plan;
}

Plan plan_from(const Op& op, Arguments arguments, const torch::jit::Stack& results) {
  Plan plan;
  if (!op.has_out) {
    for (const c10::IValue& result : results) add_outputs(result, plan);
    return plan;
  }
  // The `out` tensors come after any other that the op writes.
  const std::vector<at::Tensor> written = written_tensors(op, arguments);
  for (std::size_t i = 0, position = written.size() - results.size(); i < results.size(); ++i) {
    const at::Tensor& result = results[i].toTensor();
    if (written.at(position + i).sizes() != result.sizes())
      plan.resizes.emplace_back(position + i, libtorch::result_layout(result));
  }
  return plan;
}

}  // namespace

Plan infer(const Op& op, Arguments arguments, const Device& device) {
  const at::DisableRecordFunctionGuard unseen;  // A profile would count these ops as the program's.
  if (op.data_dependent) return {.route = Plan::Route::kAsk};
  try {
    if (const auto results = apply_shape_rule(op, arguments, device))
      return plan_from(op, arguments, *results);
    Plan plan = run_on_meta(op, arguments);
    correct_outputs(op, arguments, device, plan.outputs);
    return plan;
  } catch (const std::exception&) {
    const bool no_shape_function = dismiss_exception();
    const bool makes_nothing =
        !op.has_out && std::ranges::all_of(op.returned_parameters, [](const auto& returned) {
          return returned.has_value();
        });
    return {.route = no_shape_function && makes_nothing ? Plan::Route::kRun : Plan::Route::kAsk};
  }
}

}  // namespace teletensor::device
