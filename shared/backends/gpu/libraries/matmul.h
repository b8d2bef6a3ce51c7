// This multiplies matrices of floats, with the vendor's BLAS library where that can.
#pragma once

#include "shared/backends/gpu/run.h"

namespace teletensor::gpu {

// No tensor is empty, and the result's rows are contiguous. It may be float32 where the inputs are
// narrower.
void multiply(const Array& result, const Array& a, const Array& b, Run& run);

}  // namespace teletensor::gpu
