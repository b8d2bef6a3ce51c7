#include "client/python/device/attention.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/grad_mode.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "client/python/device/forward.h"
#include "client/python/device/transforms.h"
#include "shared/backends/libtorch/attention_schema.h"

namespace teletensor::device {
namespace {

using at::Tensor;
using std::optional;
using Wanted = std::array<bool, 4>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

std::int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value,
                    const optional<Tensor>& bias, double dropout, bool causal,
                    optional<double> /*scale*/, bool grouped) {
  const auto fits = [&] {
    for (const Tensor& tensor : {query, key, value}) {
      if (tensor.dim() != 4 || tensor.numel() == 0 || tensor.size(0) != query.size(0)) return false;
    }
    const bool heads_fit =
        grouped ? query.size(1) % key.size(1) == 0 : query.size(1) == key.size(1);
    const std::array scores = {query.size(0), query.size(1), query.size(2), key.size(2)};
    return query.is_floating_point() && heads_fit && key.size(1) == value.size(1) &&
           key.size(2) == value.size(2) && query.size(3) == key.size(3) && dropout >= 0 &&
           dropout <= 1 &&
           (!bias || (!causal && bias->dim() >= 2 && at::is_expandable_to(bias->sizes(), scores)));
  };
  const at::Context& context = at::globalContext();
  const bool traced = is_transformed({query, key, value, bias.value_or(Tensor())});
  const bool fusing = context.userEnabledOverrideableSDP() || !context.userEnabledMathSDP();
  return static_cast<std::int64_t>(fusing && !traced && fits() ? at::SDPBackend::overrideable
                                                               : at::SDPBackend::math);
}

// Fused kernels put the heads inside the positions.
Tensor with_heads_inside(const Tensor& like, std::int64_t width) {
  return at::empty({like.size(0), like.size(2), like.size(1), width}, like.options())
      .transpose(1, 2);
}

std::tuple<Tensor, Tensor> forward_shapes(const Tensor& query, const Tensor& /*key*/,
                                          const Tensor& value, const optional<Tensor>& /*bias*/,
                                          double /*dropout*/, bool /*causal*/,
                                          optional<double> /*scale*/, Wanted wanted) {
  return {query.size(3) == value.size(3) ? at::empty_like(query)
                                         : with_heads_inside(query, value.size(3)),
          wanted == Wanted{} ? Tensor() : at::empty({}, query.options().dtype(at::kLong))};
}

Gradients backward_shapes(const Tensor& query, const Tensor& key, const Tensor& value,
                          const optional<Tensor>& bias, double /*dropout*/, bool /*causal*/,
                          optional<double> /*scale*/, Wanted wanted, const Tensor& /*state*/,
                          const Tensor& /*grad*/) {
  const auto gradient = [](bool is_wanted, const Tensor& input) {
    return is_wanted ? with_heads_inside(input, input.size(3)) : Tensor();
  };
  return {gradient(wanted[0], query), gradient(wanted[1], key), gradient(wanted[2], value),
          wanted[3] && bias ? at::empty(bias->sizes(), bias->options()) : Tensor()};
}

auto attention(const Tensor& query, const Tensor& key, const Tensor& value,
               const optional<Tensor>& bias, double dropout, bool causal,
               bool /*return_debug_mask*/, optional<double> scale) {
  static const Op kAttention("teletensor::attention");
  const Wanted wanted =
      at::GradMode::is_enabled()
          ? Wanted{query.requires_grad(), key.requires_grad(), value.requires_grad(),
                   bias && bias->defined() && bias->requires_grad()}
          : Wanted{};
  torch::jit::Stack stack = {query, key, value, bias, dropout, causal, scale, wanted};
  forward(kAttention, stack);
  // Autograd saves the second result, meant for a log-sum-exp, and hands it to the backward pass.
  return std::tuple(stack[0].toTensor(), stack[1].toTensor(), Tensor(), Tensor(), query.sym_size(2),
                    key.sym_size(2), Tensor(), Tensor(), Tensor());
}

Gradients attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                             const Tensor& value, const Tensor& bias, Wanted wanted,
                             const Tensor& /*out*/, const Tensor& state,
                             const Tensor& /*cum_seq_q*/, const Tensor& /*cum_seq_k*/,
                             std::int64_t /*max_q*/, std::int64_t /*max_k*/, double dropout,
                             bool causal, const Tensor& /*philox_seed*/,
                             const Tensor& /*philox_offset*/, optional<double> scale) {
  static const Op kBackward("teletensor::attention_backward");
  if (!grad.defined()) return {};
  torch::jit::Stack stack = {query, key, value, bias, dropout, causal, scale, wanted, state, grad};
  forward(kBackward, stack);
  return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(), stack[3].toTensor()};
}

}  // namespace

void register_attention(torch::Library& aten, torch::Library& own) {
  for (const char* schema : libtorch::kAttentionSchemas) own.def(schema);
  own.impl("attention", c10::DispatchKey::Meta, TORCH_FN(forward_shapes));
  own.impl("attention_backward", c10::DispatchKey::Meta, TORCH_FN(backward_shapes));
  aten.impl("_scaled_dot_product_fused_attention_overrideable", TORCH_FN(attention));
  aten.impl("_scaled_dot_product_fused_attention_overrideable_backward",
            TORCH_FN(attention_backward));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
}

}  // namespace teletensor::device
