// These describe strided tensors in the terms of a BLAS library, and need none.
#pragma once

#include "shared/backends/gpu/plan/geometry.h"
#include "shared/kernels/frame.h"

namespace teletensor::gpu {

using kernels::Array;

// A column-major matrix, as it is stored.
struct BlasMatrix {
  Index rows = 0;
  Index columns = 0;
  Index leading = 0;  // From one column to the next.
  bool transposed = false;
};

// BLAS is column-major, so it finds c = a * b as c' = b' * a'. This is the matrix that gives
// the transpose of a tensor's last two axes, if there is one.
std::optional<BlasMatrix> blas_transpose_of(const Array& matrices);

// The batch axes of the result, `a` and `b`. Each of its rows takes one strided-batched call.
Walk<3> product_batches(const Array& a, const Array& b, const Array& result);

// Whether an operand of that product must be made contiguous first.
bool needs_packing(const Array& operand, const Array& result);

}  // namespace teletensor::gpu
