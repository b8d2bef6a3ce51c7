#include "client/python/device/autocast.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_native_multi_head_attention.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>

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

// PyTorch's layers take their fused path unless CUDA's autocast is on. This is the other path,
// whose ops each get their own precision.
at::Tensor encoder_layer(const at::Tensor& source, std::int64_t width, std::int64_t heads,
                         const at::Tensor& qkv_weight, const at::Tensor& qkv_bias,
                         const at::Tensor& out_weight, const at::Tensor& out_bias, bool uses_gelu,
                         bool norm_first, double eps, const at::Tensor& norm1_weight,
                         const at::Tensor& norm1_bias, const at::Tensor& norm2_weight,
                         const at::Tensor& norm2_bias, const at::Tensor& up_weight,
                         const at::Tensor& up_bias, const at::Tensor& down_weight,
                         const at::Tensor& down_bias, const std::optional<at::Tensor>& mask,
                         std::optional<std::int64_t> mask_type) {
  const auto attend = [&](const at::Tensor& x) {
    return std::get<0>(at::_native_multi_head_attention(x, x, x, width, heads, qkv_weight, qkv_bias,
                                                        out_weight, out_bias, mask, false, true,
                                                        mask_type));
  };
  const auto feed_forward = [&](const at::Tensor& x) {
    const at::Tensor hidden = at::linear(x, up_weight, up_bias);
    return at::linear(uses_gelu ? at::gelu(hidden) : hidden.relu(), down_weight, down_bias);
  };
  const auto block = [&](const at::Tensor& x, const auto& body, const at::Tensor& weight,
                         const at::Tensor& bias) {
    const auto norm = [&](const at::Tensor& y) {
      return at::layer_norm(y, {width}, weight, bias, eps);
    };
    return norm_first ? x + body(norm(x)) : norm(x + body(x));
  };
  return block(block(source, attend, norm1_weight, norm1_bias), feed_forward, norm2_weight,
               norm2_bias);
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
  add<Policy::kLower>(aten, {"_native_multi_head_attention"});
  aten.impl("_transformer_encoder_layer_fwd", TORCH_FN(encoder_layer));
  // CUDA gives the norms a dtype by way of another overload, and refuses the last.
  add<Policy::kFloat>(aten, {"norm.Scalar", "norm.ScalarOpt_dim", "binary_cross_entropy"});
  fallback.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace teletensor::device
