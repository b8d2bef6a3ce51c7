// PyTorch's CPU kernels of `tril` and `triu` step through all of an `out` tensor's batches with one
// stride. With two or more batch axes that are not contiguous, they write outside its memory.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>

namespace teletensor::libtorch {

// A safe kernel for `aten::tril.out` or `aten::triu.out` on the CPU, and null for any other op.
const c10::KernelFunction* find_triangle_kernel(std::string_view name);

}  // namespace teletensor::libtorch
