#include "client/python/device/composites.h"

#include <ATen/TensorOperators.h>

#include "client/python/device/forward.h"

namespace teletensor::device {
namespace {

using at::Tensor;
using Bias = std::optional<Tensor>;

Tensor biased(const Tensor& gates, const Bias& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The last result of each is a workspace for a fused backward pass, which these don't have.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden,
                                             const Tensor& cell, const Bias& input_bias,
                                             const Bias& hidden_bias) {
  const std::vector<Tensor> gates =
      (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = (gates[1].sigmoid() * cell).addcmul(gates[0].sigmoid(), gates[2].tanh());
  return {gates[3].sigmoid() * next.tanh(), next, Tensor()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden,
                                    const Tensor& hidden, const Bias& input_bias,
                                    const Bias& hidden_bias) {
  const std::vector<Tensor> x = biased(from_input, input_bias).chunk(3, 1);
  const std::vector<Tensor> h = biased(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = x[2].addcmul((x[0] + h[0]).sigmoid(), h[2]).tanh();
  return {candidate.addcmul((x[1] + h[1]).sigmoid(), hidden - candidate), Tensor()};
}

// CUDA's takes integers, which is how mixtures of experts count their tokens.
Tensor histc(const Tensor& self, std::int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  static const Op kHistc("aten::histc");
  const bool converts = at::isIntegralType(self.scalar_type(), /*includeBool=*/false) &&
                        !remote_storage(self.storage()).device->is_gpu();
  torch::jit::Stack stack = {converts ? self.to(at::kDouble) : self, bins, min, max};
  forward(kHistc, stack);
  return stack[0].toTensor().to(self.scalar_type());
}

}  // namespace

void register_composites(torch::Library& aten, torch::Library& autograd) {
  for (torch::Library* const library : {&aten, &autograd}) {
    library->impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    library->impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
  }
  aten.impl("histc", TORCH_FN(histc));
}

}  // namespace teletensor::device
