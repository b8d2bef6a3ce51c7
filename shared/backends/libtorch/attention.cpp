// The server's half of attention_schema.h.

#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include "shared/backends/libtorch/attention_schema.h"
#include "shared/backends/libtorch/kept_graph.h"

namespace teletensor::libtorch {
namespace {

using at::Tensor;
using Wanted = std::array<bool, 4>;

Differentiable attention(Tensors inputs, double dropout, bool causal, std::optional<double> scale,
                         Wanted wanted) {
  const auto attend = [=](const Tensors& in) -> Tensors {
    const bool grouped = in[0].size(1) != in[1].size(1);
    return {at::scaled_dot_product_attention(in[0], in[1], in[2],
                                             in[3].defined() ? std::optional(in[3]) : std::nullopt,
                                             dropout, causal, scale, grouped)};
  };
  return {attend, std::move(inputs), std::vector<bool>(wanted.begin(), wanted.end())};
}

std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const std::optional<Tensor>& bias, double dropout, bool causal,
                                   std::optional<double> scale, Wanted wanted) {
  const auto [outputs, state] = run_forward(
      attention({query, key, value, bias.value_or(Tensor())}, dropout, causal, scale, wanted));
  return {outputs[0], state};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& query, const Tensor& key,
                                                    const Tensor& value,
                                                    const std::optional<Tensor>& bias,
                                                    double dropout, bool causal,
                                                    std::optional<double> scale, Wanted wanted,
                                                    const Tensor& state, const Tensor& grad) {
  const Tensors grads = run_backward(
      attention({query, key, value, bias.value_or(Tensor())}, dropout, causal, scale, wanted),
      state, {grad}, /*keep_graph=*/true);
  return {grads[0], grads[1], grads[2], grads[3]};
}

}  // namespace

TORCH_LIBRARY(teletensor, library) {
  for (const char* schema : kAttentionSchemas) library.def(schema);
  library.impl("attention", c10::DispatchKey::CompositeExplicitAutograd, forward);
  library.impl("attention_backward", c10::DispatchKey::CompositeExplicitAutograd, backward);
}

}  // namespace teletensor::libtorch
