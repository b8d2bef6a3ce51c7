// These describe strided tensors in the terms of cuBLASLt and cuDNN. It needs neither.
#pragma once

#include "shared/backends/cuda/plan/geometry.h"
#include "shared/kernels/frame.h"
#include "shared/ops/core/windows.h"

namespace teletensor::cuda {

using kernels::Array;

// A column-major matrix, as it is stored.
struct BlasMatrix {
  Index rows = 0;
  Index columns = 0;
  Index leading = 0;  // From one column to the next.
  bool transposed = false;
};

// cuBLASLt is column-major, so it finds c = a * b as c' = b' * a'. This is the matrix that gives
// the transpose of a tensor's last two axes, if there is one.
std::optional<BlasMatrix> blas_transpose_of(const Array& matrices);

// The batch axes of the result, `a` and `b`. Each of its rows takes one strided-batched call.
Walk<3> product_batches(const Array& a, const Array& b, const Array& result);

// Whether an operand of that product must be made contiguous first.
bool needs_packing(const Array& operand, const Array& result);

// The largest power of two, up to 256, that every matrix and column of a batch is aligned to.
std::uint32_t blas_alignment(const void* first, DType dtype, Index leading, Index batch_stride);

struct DnnLayout {
  bool operator==(const DnnLayout&) const = default;

  Shape sizes;
  Shape strides;
};

// cuDNN has no convolution along one axis, so that gets a second, of size 1, in front of it.
struct DnnConvolution {
  explicit DnnConvolution(const ops::Convolution& geometry);

  DnnLayout x, w, y;  // Contiguous.
  Shape stride, padding, dilation;
};

// As [batch, heads, positions, width], if cuDNN's fused attention can read or write it where it is.
// With one batch axis there is one head, and more than two must merge.
std::optional<DnnLayout> attention_layout(const Array& tensor);

}  // namespace teletensor::cuda
