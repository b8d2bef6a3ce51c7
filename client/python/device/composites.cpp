#include "client/python/device/composites.h"

#include <ATen/ops/conj_physical.h>

#include "client/python/device/forward.h"
#include "client/python/device/storages.h"

namespace teletensor::device {
namespace {

using at::Tensor;

// CUDA's takes integers, which is how mixtures of experts count their tokens.
Tensor histc(const Tensor& self, std::int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  static const Op kHistc("aten::histc");
  const bool converts = at::isIntegralType(self.scalar_type(), /*includeBool=*/false) &&
                        !remote_storage(self.storage()).device->is_gpu();
  torch::jit::Stack stack = {converts ? self.to(at::kDouble) : self, bins, min, max};
  forward(kHistc, stack);
  return stack[0].toTensor().to(self.scalar_type());
}

// PyTorch's own calls a device's kernel without the dispatcher, and knows none for ours.
Tensor& conjugate_in_place(Tensor& self) { return at::conj_physical_out(self, self); }

// The observer's kernel sizes its state at its first call. Only a client can resize a tensor, so
// this does that for it.
std::tuple<Tensor, Tensor> observe_and_quantize(const Tensor& self, const Tensor& observer_on,
                                                const Tensor& quantizer_on, Tensor& running_min,
                                                Tensor& running_max, Tensor& scale,
                                                Tensor& zero_point, double averaging,
                                                std::int64_t lowest, std::int64_t highest,
                                                std::int64_t axis, bool per_row, bool symmetric) {
  static const Op kObserve("aten::_fused_moving_avg_obs_fq_helper");
  if (per_row && running_min.numel() == 0 && axis < self.dim()) {
    const std::int64_t rows = self.size(axis);
    running_min.resize_({rows}).fill_(std::numeric_limits<float>::infinity());
    running_max.resize_({rows}).fill_(-std::numeric_limits<float>::infinity());
    scale.resize_({rows});
    zero_point.resize_({rows});
  }
  torch::jit::Stack stack = {self,  observer_on, quantizer_on, running_min, running_max,
                             scale, zero_point,  averaging,    lowest,      highest,
                             axis,  per_row,     symmetric};
  forward(kObserve, stack);
  return {stack[0].toTensor(), stack[1].toTensor()};
}

}  // namespace

void register_composites(torch::Library& aten) {
  aten.impl("histc", TORCH_FN(histc));
  aten.impl("conj_physical_", TORCH_FN(conjugate_in_place));
  aten.impl("_fused_moving_avg_obs_fq_helper", TORCH_FN(observe_and_quantize));
}

}  // namespace teletensor::device
