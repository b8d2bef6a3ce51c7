// These describe strided tensors in the terms of cuBLASLt and cuDNN. It needs neither.
#pragma once

#include "shared/backends/gpu/plan/matrices.h"
#include "shared/ops/core/windows.h"

namespace teletensor::gpu {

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

}  // namespace teletensor::gpu
