// These tell whether one of PyTorch's transforms is watching a call, so that a fused op must be
// sent as its parts.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include <algorithm>

namespace teletensor::device {

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

// Under torch.func, forward-mode autodiff or a tensor subclass, as in export. Each of those must
// see the ops that a fused one is made of, since the graph that a server keeps for it is out of
// their reach.
inline bool is_transformed(at::TensorList tensors) {
  return c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
           return tensor.defined() &&
                  (tensor.key_set().has_any(at::kTensorSubclassLike) || has_tangent(tensor));
         });
}

}  // namespace teletensor::device
