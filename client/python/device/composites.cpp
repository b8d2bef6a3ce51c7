#include "client/python/device/composites.h"

#include "client/python/device/forward.h"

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

}  // namespace

void register_composites(torch::Library& aten) { aten.impl("histc", TORCH_FN(histc)); }

}  // namespace teletensor::device
