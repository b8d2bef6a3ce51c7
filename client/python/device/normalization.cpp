#include "client/python/device/normalization.h"

#include <ATen/ops/group_norm_native.h>
#include <ATen/ops/native_batch_norm_backward.h>

#include "client/python/device/forward.h"
#include "client/python/device/python.h"

namespace teletensor::device {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Three batch_norm(const Tensor& input, const Optional& weight, const Optional& bias,
                 const Optional& mean, const Optional& variance, bool training, double momentum,
                 double eps) {
  static const Op kTraining("aten::native_batch_norm");
  static const Op kEvaluating = [] {
    Op op = kTraining;
    for (Parameter& parameter : op.parameters) parameter.access = Access::kRead;
    return op;
  }();
  torch::jit::Stack stack = {input, weight, bias, mean, variance, training, momentum, eps};
  forward(training ? kTraining : kEvaluating, stack);
  return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()};
}

Three with_statistics(const Tensor& input, const Optional& weight, const Optional& bias,
                      Tensor& mean, Tensor& variance, bool training, double momentum, double eps) {
  return batch_norm(input, weight, bias, mean, variance, training, momentum, eps);
}

Three without_statistics(const Tensor& input, const Optional& weight, const Optional& bias,
                         bool training, double momentum, double eps) {
  return batch_norm(input, weight, bias, {}, {}, training, momentum, eps);
}

// The server keeps cuDNN's reserve itself.
Four with_reserve(const Three& results) {
  const Tensor& output = std::get<0>(results);
  return std::tuple_cat(results, std::tuple(output.new_empty({0}, at::kByte)));
}

Four with_update(const Tensor& input, const Optional& weight, const Optional& bias, Tensor& mean,
                 Tensor& variance, double momentum, double eps) {
  return with_reserve(batch_norm(input, weight, bias, mean, variance, true, momentum, eps));
}

Four no_update(const Tensor& input, const Optional& weight, const Optional& bias,
               const Optional& mean, const Optional& variance, double momentum, double eps) {
  return with_reserve(batch_norm(input, weight, bias, mean, variance, false, momentum, eps));
}

Three backward_with_reserve(const Tensor& grad, const Tensor& input, const Tensor& weight,
                            const Optional& mean, const Optional& variance,
                            const Optional& saved_mean, const Optional& saved_invstd, bool updated,
                            double eps, std::array<bool, 3> wanted, const Tensor& /*reserve*/) {
  return at::native_batch_norm_backward(grad, input, weight, mean, variance, saved_mean,
                                        saved_invstd, updated, eps, wanted);
}

// PyTorch keeps a channels-last input so for a device like ours, and CUDA's kernel refuses that.
Tensor group_norm(const Tensor& input, std::int64_t groups, const Optional& weight,
                  const Optional& bias, double eps, bool cudnn_enabled) {
  const bool on_gpu = input.is_privateuseone() && raising_in_python([&] {
                        return device_at(input.device().index())->is_gpu();
                      });
  return at::native::group_norm(on_gpu ? input.contiguous() : input, groups, weight, bias, eps,
                                cudnn_enabled);
}

}  // namespace

void register_normalization(torch::Library& aten, torch::Library& autograd) {
  aten.impl("native_batch_norm", TORCH_FN(batch_norm));
  aten.impl("_native_batch_norm_legit", TORCH_FN(with_statistics));
  aten.impl("_native_batch_norm_legit.no_stats", TORCH_FN(without_statistics));
  aten.impl("_batch_norm_with_update", TORCH_FN(with_update));
  aten.impl("_batch_norm_no_update", TORCH_FN(no_update));
  aten.impl("batch_norm_backward", TORCH_FN(backward_with_reserve));
  for (torch::Library* const library : {&aten, &autograd})
    library->impl("group_norm", TORCH_FN(group_norm));
}

}  // namespace teletensor::device
