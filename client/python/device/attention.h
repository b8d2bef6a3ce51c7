// This sends scaled_dot_product_attention as one op each way, through the hook that PyTorch offers
// backends. Calls that no fused kernel would take are left to PyTorch's own decomposition.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

// `own` is the library that defines the `teletensor` namespace.
void register_attention(torch::Library& aten, torch::Library& own);

}  // namespace teletensor::device
