#include "client/python/device/autocast.h"

#include <ATen/autocast_mode.h>

#include <ranges>

#include "client/python/device/devices.h"
#include "client/python/device/op.h"

namespace teletensor::device {
namespace {

enum class Policy : std::uint8_t { kLower, kFloat, kFloatResult, kWidest };

void cast(c10::IValue& value, at::ScalarType dtype) {
  if (value.isTensor()) {
    value = at::autocast::cached_cast(dtype, value.toTensor(), kRemote);
  } else if (value.isTensorList()) {
    c10::List<at::Tensor> list;
    for (const c10::IValue& element : value.toListRef())
      list.push_back(at::autocast::cached_cast(dtype, element.toTensor(), kRemote));
    value = list;
  }
}

template <Policy kPolicy>
void run_cast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const std::size_t count = op.schema().arguments().size();
  const Arguments arguments = std::span(*stack).last(count);
  if (kPolicy == Policy::kFloatResult) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value_or(0)];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kRemote))
      dtype = at::kFloat;
  } else {
    at::ScalarType dtype =
        kPolicy == Policy::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kRemote);
    for (const c10::IValue& argument : kPolicy == Policy::kWidest ? arguments : Arguments()) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        dtype = at::autocast::prioritize(dtype, tensor, kRemote);
      });
    }
    // Last to first, as PyTorch's kernels do it.
    for (c10::IValue& argument : std::views::reverse(arguments)) cast(argument, dtype);
  }
  op.callBoxed(stack);
}

template <Policy kPolicy>
void add(torch::Library& aten, std::initializer_list<const char*> names) {
  for (const char* const name : names)
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<run_cast<kPolicy>>());
}

}  // namespace

void register_autocast(torch::Library& aten, torch::Library& fallback) {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): a name is joined to its overload
#define TELETENSOR_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  add<Policy::kLower>(aten, {AT_FORALL_LOWER_PRECISION_FP(TELETENSOR_NAME)});
  add<Policy::kFloat>(aten, {AT_FORALL_FP32(TELETENSOR_NAME)});
  add<Policy::kFloatResult>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(TELETENSOR_NAME)});
  add<Policy::kWidest>(aten, {AT_FORALL_PROMOTE(TELETENSOR_NAME)});
#undef TELETENSOR_NAME
  // NOLINTEND(bugprone-suspicious-missing-comma)
  // CUDA casts these where they reach cuDNN.
  add<Policy::kLower>(aten, {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input",
                             "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"});
  // CUDA gives the norms a dtype by way of another overload, and refuses the last.
  add<Policy::kFloat>(aten, {"norm.Scalar", "norm.ScalarOpt_dim", "binary_cross_entropy"});
  fallback.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace teletensor::device
