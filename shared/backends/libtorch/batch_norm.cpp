#include "shared/backends/libtorch/batch_norm.h"

#include <ATen/Context.h>
#include <ATen/core/boxing/impl/boxing.h>
#include <ATen/ops/_batch_norm_impl_index.h>
#include <ATen/ops/_batch_norm_impl_index_backward.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <c10/core/CompileTimeFunctionPointer.h>

#include "shared/backends/libtorch/attached.h"

namespace teletensor::libtorch {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

// It hangs on the saved mean.
struct Choice {
  std::int64_t implementation;
  Tensor reserve;
};

Three forward(const Tensor& input, const Optional& weight, const Optional& bias,
              const Optional& running_mean, const Optional& running_var, bool training,
              double momentum, double eps) {
  Tensor output;
  Tensor mean;
  Tensor invstd;
  Choice choice{};
  if (input.numel() == 0 || input.dim() < 2) {
    std::tie(output, mean, invstd) = at::native_batch_norm(input, weight, bias, running_mean,
                                                           running_var, training, momentum, eps);
  } else {
    std::tie(output, mean, invstd, choice.reserve, choice.implementation) =
        at::_batch_norm_impl_index(input, weight, bias, running_mean, running_var, training,
                                   momentum, eps, at::globalContext().userEnabledCuDNN());
  }
  if (!training) return {output, mean.new_empty({0}), invstd.new_empty({0})};
  return {output, choice.reserve.defined() ? attach(mean, std::move(choice)) : mean, invstd};
}

// cuDNN saves the same statistics as PyTorch's own kernel, which can therefore always stand in.
Three backward(const Tensor& grad, const Tensor& input, const Optional& weight,
               const Optional& running_mean, const Optional& running_var, const Optional& mean,
               const Optional& invstd, bool training, double eps, std::array<bool, 3> wanted) {
  const Choice* const choice = mean && mean->defined() ? attached_to<Choice>(*mean) : nullptr;
  if (choice == nullptr) {
    return at::native_batch_norm_backward(grad, input, weight, running_mean, running_var, mean,
                                          invstd, training, eps, wanted);
  }
  // cuDNN's forward op was given these so, and its backward op insists on it.
  const bool is_cudnn = choice->implementation != 0;
  const at::MemoryFormat format = input.suggest_memory_format();
  return at::_batch_norm_impl_index_backward(
      choice->implementation, is_cudnn ? input.contiguous(format) : input,
      is_cudnn ? grad.contiguous(format) : grad, is_cudnn && weight ? weight->contiguous() : weight,
      running_mean, running_var, mean, invstd, training, eps, wanted, choice->reserve);
}

}  // namespace

const c10::KernelFunction* find_batch_norm_kernel(std::string_view name) {
  static const auto kForward = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(forward));
  static const auto kBackward = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(backward));
  if (name == "aten::native_batch_norm") return &kForward;
  return name == "aten::native_batch_norm_backward" ? &kBackward : nullptr;
}

}  // namespace teletensor::libtorch
