// This multiplies matrices of floats with cuBLASLt.
#pragma once

#include "shared/backends/cuda/run.h"

namespace teletensor::cuda {

void check(cublasStatus_t status, std::string_view doing);

// No tensor is empty, and the result's rows are contiguous. It may be float32 where the inputs are
// narrower. Sums are in at least float32, and never TF32.
void multiply(const Array& result, const Array& a, const Array& b, Run& run);

}  // namespace teletensor::cuda
