#include "shared/backends/libtorch/portable_kernels.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/boxing/impl/boxing.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/var_mean.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/CompileTimeFunctionPointer.h>

#include <limits>
#include <map>
#include <numeric>

namespace teletensor::libtorch {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Two = std::tuple<Tensor, Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

bool is_given(const Optional& tensor) { return tensor && tensor->defined(); }
Tensor or_undefined(const Optional& tensor) { return tensor.value_or(Tensor()); }

// In the dtype that CUDA's kernels compute in.
Tensor widened(const Tensor& tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }

at::DimVector axes_between(std::int64_t first, std::int64_t end) {
  at::DimVector axes(std::max<std::int64_t>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Two rms_norm(const Tensor& input, at::IntArrayRef shape, const Optional& weight,
             std::optional<double> eps) {
  const Tensor x = widened(input);
  const double least = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                      : std::numeric_limits<float>::epsilon();
  const at::DimVector axes = axes_between(x.dim() - std::ssize(shape), x.dim());
  const Tensor scale = x.pow(2).mean(axes, /*keepdim=*/true).add(eps.value_or(least)).rsqrt();
  const Tensor result = is_given(weight) ? x * scale * or_undefined(weight) : x * scale;
  return {result.to(input.scalar_type()).contiguous(), scale.contiguous()};
}

Two rms_norm_backward(const Tensor& grad, const Tensor& input, at::IntArrayRef shape,
                      const Tensor& scale, const Optional& weight, std::array<bool, 2> wanted) {
  const Tensor normalized = widened(input) * scale;
  const Tensor scaled = is_given(weight) ? widened(grad) * or_undefined(weight) : widened(grad);
  Tensor grad_input;
  Tensor grad_weight;
  if (wanted[0]) {
    const at::DimVector axes = axes_between(input.dim() - std::ssize(shape), input.dim());
    const Tensor along = (scaled * normalized).mean(axes, /*keepdim=*/true);
    grad_input = ((scaled - normalized * along) * scale).to(input.scalar_type()).contiguous();
  }
  if (wanted[1] && is_given(weight))
    grad_weight = (widened(grad) * normalized).sum_to_size(shape).to(input.scalar_type());
  return {grad_input, grad_weight};
}

// The recurrent cells. Each returns a workspace with the gates, for its backward op.

Tensor biased(const Tensor& gates, const Optional& bias) {
  return is_given(bias) ? widened(gates) + or_undefined(bias) : widened(gates);
}

Three lstm_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& cell,
                const Optional& input_bias, const Optional& hidden_bias) {
  const std::vector<Tensor> sums =
      (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(4, 1);
  const std::array gates = {sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(),
                            sums[3].sigmoid()};
  const Tensor next = (gates[1] * cell).addcmul(gates[0], gates[2]);
  const at::ScalarType dtype = cell.scalar_type();
  return {(gates[3] * next.tanh()).to(dtype), next.to(dtype), at::cat(gates, 1).to(dtype)};
}

Three lstm_cell_backward(const Optional& grad_hidden, const Optional& grad_next, const Tensor& cell,
                         const Tensor& next, const Tensor& workspace, bool has_bias) {
  if (!is_given(grad_hidden) && !is_given(grad_next)) return {};
  const std::vector<Tensor> gates = widened(workspace).chunk(4, 1);
  const Tensor squashed = widened(next).tanh();
  const Tensor from_hidden =
      is_given(grad_hidden) ? or_undefined(grad_hidden) : at::zeros_like(next);
  Tensor total = from_hidden * gates[3] * (1 - squashed * squashed);
  if (is_given(grad_next)) total = total + or_undefined(grad_next);
  const auto slope = [](const Tensor& sigmoid) { return sigmoid * (1 - sigmoid); };
  const Tensor grad_gates =
      at::cat(
          {total * gates[2] * slope(gates[0]), total * cell * slope(gates[1]),
           total * gates[0] * (1 - gates[2] * gates[2]), from_hidden * squashed * slope(gates[3])},
          1)
          .to(cell.scalar_type());
  return {grad_gates, (total * gates[1]).to(cell.scalar_type()),
          has_bias ? grad_gates.sum(0) : Tensor()};
}

Two gru_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden,
             const Optional& input_bias, const Optional& hidden_bias) {
  const std::vector<Tensor> x = biased(from_input, input_bias).chunk(3, 1);
  const std::vector<Tensor> h = biased(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor reset = (x[0] + h[0]).sigmoid();
  const Tensor update = (x[1] + h[1]).sigmoid();
  const Tensor candidate = x[2].addcmul(reset, h[2]).tanh();
  const at::ScalarType dtype = hidden.scalar_type();
  return {candidate.addcmul(update, hidden - candidate).to(dtype),
          at::cat({reset, update, candidate, widened(hidden), h[2]}, 1).to(dtype)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad,
                                                                     const Tensor& workspace,
                                                                     bool has_bias) {
  const std::vector<Tensor> saved = widened(workspace).chunk(5, 1);
  const auto& [reset, update, candidate, hidden, from_hidden] =
      std::tie(saved.at(0), saved.at(1), saved.at(2), saved.at(3), saved.at(4));
  const Tensor grad_candidate = grad * (1 - update) * (1 - candidate * candidate);
  const Tensor grad_update = grad * (hidden - candidate) * update * (1 - update);
  const Tensor grad_reset = grad_candidate * from_hidden * reset * (1 - reset);
  const at::ScalarType dtype = grad.scalar_type();
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_candidate}, 1).to(dtype);
  const Tensor grad_hidden =
      at::cat({grad_reset, grad_update, grad_candidate * reset}, 1).to(dtype);
  return {grad_input, grad_hidden, (grad * update).to(dtype),
          has_bias ? grad_input.sum(0) : Tensor(), has_bias ? grad_hidden.sum(0) : Tensor()};
}

// The parts of SyncBatchNorm.

at::DimVector all_but_channels(const Tensor& input) {
  at::DimVector axes = axes_between(2, input.dim());
  axes.push_back(0);
  return axes;
}

Tensor along_channels(const Tensor& values, const Tensor& input) {
  at::DimVector shape(input.dim(), 1);
  shape.at(1) = input.size(1);
  return values.reshape(shape);
}

Two batch_norm_stats(const Tensor& input, double eps) {
  const auto [variance, mean] =
      at::var_mean(widened(input), all_but_channels(input), /*unbiased=*/false);
  return {mean, (variance + eps).rsqrt()};
}

Tensor batch_norm_elemt(const Tensor& input, const Optional& weight, const Optional& bias,
                        const Tensor& mean, const Tensor& invstd, double /*eps*/) {
  const Tensor scale = is_given(weight) ? invstd * or_undefined(weight) : invstd;
  Tensor result = (input - along_channels(mean, input)) * along_channels(scale, input);
  if (is_given(bias)) result = result + along_channels(or_undefined(bias), input);
  return result.to(input.scalar_type());
}

Two gather_stats_with_counts(const Tensor& /*input*/, const Tensor& means, const Tensor& invstds,
                             const Optional& running_mean, const Optional& running_var,
                             double momentum, double eps, const Tensor& counts) {
  const Tensor shares = counts.to(means.scalar_type()).reshape({-1, 1});
  const Tensor total = shares.sum();
  const Tensor mean = (means * shares).sum(0) / total;
  const Tensor spreads = invstds.pow(-2) - eps + (means - mean).pow(2);
  const Tensor squares = at::where(shares > 0, spreads * shares, 0).sum(0);
  if (is_given(running_mean)) or_undefined(running_mean).mul_(1 - momentum).add_(mean, momentum);
  if (is_given(running_var))
    or_undefined(running_var).mul_(1 - momentum).add_(squares / (total - 1), momentum);
  return {mean, (squares / total + eps).rsqrt()};
}

Two gather_stats(const Tensor& input, const Tensor& means, const Tensor& invstds,
                 const Optional& running_mean, const Optional& running_var, double momentum,
                 double eps, std::int64_t count) {
  return gather_stats_with_counts(input, means, invstds, running_mean, running_var, momentum, eps,
                                  at::full({means.size(0)}, count, means.options()));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_reduce(const Tensor& grad, const Tensor& input,
                                                           const Tensor& mean, const Tensor& invstd,
                                                           const Optional& weight, bool for_input,
                                                           bool for_weight, bool for_bias) {
  const at::DimVector axes = all_but_channels(input);
  const Tensor sum = widened(grad).sum(axes);
  const Tensor moment = (grad * (input - along_channels(mean, input))).sum(axes);
  const at::ScalarType dtype = (is_given(weight) ? or_undefined(weight) : mean).scalar_type();
  return {for_input ? sum : Tensor(), for_input ? moment : Tensor(),
          for_weight ? (moment * invstd).to(dtype) : Tensor(),
          for_bias ? sum.to(dtype, /*non_blocking=*/false, /*copy=*/true) : Tensor()};
}

Tensor backward_elemt(const Tensor& grad, const Tensor& input, const Tensor& mean,
                      const Tensor& invstd, const Optional& weight, const Tensor& sum,
                      const Tensor& moment, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor slope = along_channels(invstd * invstd * moment / total, input);
  const Tensor scale = is_given(weight) ? invstd * or_undefined(weight) : invstd;
  const Tensor centred = input - along_channels(mean, input);
  return ((grad - along_channels(sum / total, input) - centred * slope) *
          along_channels(scale, input))
      .to(input.scalar_type());
}

// The products with an `out_dtype`.

Tensor product(const Tensor& left, const Tensor& right, at::ScalarType dtype) {
  return left.to(dtype).matmul(right.to(dtype));
}

Tensor added_product(const Tensor& self, const Tensor& left, const Tensor& right,
                     at::ScalarType dtype, const at::Scalar& beta, const at::Scalar& alpha) {
  return left.dim() == 2 ? self.to(dtype).addmm(left.to(dtype), right.to(dtype), beta, alpha)
                         : self.to(dtype).baddbmm(left.to(dtype), right.to(dtype), beta, alpha);
}

}  // namespace

const c10::KernelFunction* find_portable_kernel(std::string_view name) {
  const auto of = [](auto function) {
    return c10::KernelFunction::makeFromUnboxedFunction(function);
  };
  static const auto& kKernels = *new std::map<std::string_view, c10::KernelFunction>{
      {"aten::_fused_rms_norm", of(TORCH_FN(rms_norm))},
      {"aten::_fused_rms_norm_backward", of(TORCH_FN(rms_norm_backward))},
      {"aten::_thnn_fused_gru_cell", of(TORCH_FN(gru_cell))},
      {"aten::_thnn_fused_gru_cell_backward", of(TORCH_FN(gru_cell_backward))},
      {"aten::_thnn_fused_lstm_cell", of(TORCH_FN(lstm_cell))},
      {"aten::_thnn_fused_lstm_cell_backward_impl", of(TORCH_FN(lstm_cell_backward))},
      {"aten::addmm.dtype", of(TORCH_FN(added_product))},
      {"aten::baddbmm.dtype", of(TORCH_FN(added_product))},
      {"aten::batch_norm_backward_elemt", of(TORCH_FN(backward_elemt))},
      {"aten::batch_norm_backward_reduce", of(TORCH_FN(backward_reduce))},
      {"aten::batch_norm_elemt", of(TORCH_FN(batch_norm_elemt))},
      {"aten::batch_norm_gather_stats", of(TORCH_FN(gather_stats))},
      {"aten::batch_norm_gather_stats_with_counts", of(TORCH_FN(gather_stats_with_counts))},
      {"aten::batch_norm_stats", of(TORCH_FN(batch_norm_stats))},
      {"aten::bmm.dtype", of(TORCH_FN(product))},
      {"aten::mm.dtype", of(TORCH_FN(product))},
  };
  const auto found = kKernels.find(name);
  return found != kKernels.end() ? &found->second : nullptr;
}

}  // namespace teletensor::libtorch
