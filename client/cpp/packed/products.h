// These multiply by a packed matrix. Autodiff doesn't follow them.
#pragma once

#include "client/cpp/autodiff/record.h"
#include "teletensor/packed.h"

namespace teletensor::detail {

// [M, inputs] to [M, outputs], and back for its gradient.
Tensor packed_forward(const Tensor& x, const PackedTensor& weight);
Tensor packed_backward(const Tensor& gradient, const PackedTensor& weight);

// Records `forward(x, weight)`. It saves the weight's parts as inputs, so that gathered ones are
// let go of until `backward(gradient, weight)` needs them.
using PackedProduct = std::function<Tensor(const Tensor&, const PackedTensor&)>;
Tensor record_packed(std::string_view op, const Tensor& x, const PackedTensor& weight,
                     PackedProduct forward, PackedProduct backward);

}  // namespace teletensor::detail
