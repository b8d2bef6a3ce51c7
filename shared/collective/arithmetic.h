// This is the arithmetic of reductions, on host memory that is aligned for its dtype.
// Half-precision values are computed in float32 and rounded once. `out` may be one of the inputs.
#pragma once

#include "teletensor/collective_config.h"
#include "teletensor/dtype.h"

namespace teletensor::collective {

// Throws unless that reduction has a meaning for the dtype.
void check_reducible(DType dtype, Reduction reduction);

// A mean adds. Integers wrap, and a NaN wins a minimum or a maximum.
void combine(DType dtype, Reduction reduction, char* out, const char* left, const char* right,
             std::size_t count);

void divide(DType dtype, char* out, const char* in, std::size_t count, std::uint32_t divisor);

}  // namespace teletensor::collective
