// On the CPU, PyTorch runs a `_foreach_` op as a loop of single ops, each of which makes a tensor
// of its number and converts that. For an optimizer's many small tensors that is most of the work.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>

namespace teletensor::libtorch {

// A kernel that converts the number once, for arithmetic in place, and null for any other op.
const c10::KernelFunction* find_foreach_kernel(std::string_view name);

}  // namespace teletensor::libtorch
