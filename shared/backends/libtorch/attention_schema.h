// Fused attention crosses the wire as two ops that mean the same on every device, so that a client
// need not know which of PyTorch's kernels the server will pick, nor what that kernel saves for its
// backward pass. `state` is one int64 that stands for whatever was saved. Query and key heads may
// be grouped.
#pragma once

#include <array>

namespace teletensor::libtorch {

inline constexpr std::array kAttentionSchemas = {
    "teletensor::attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float dropout, "
    "bool causal, float? scale, bool[4] wants_grad) -> (Tensor output, Tensor state)",
    "teletensor::attention_backward(Tensor query, Tensor key, Tensor value, Tensor? bias, "
    "float dropout, bool causal, float? scale, bool[4] wants_grad, Tensor state, Tensor grad) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
};

}  // namespace teletensor::libtorch
