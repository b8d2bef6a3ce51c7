#include "shared/backends/cuda/plan/layouts.h"

#include "shared/ops/core/neural.h"

namespace teletensor::gpu {
namespace {

constexpr Index kMaxAttentionBatch = 65535;

DnnLayout contiguous_image(Shape sizes) {
  if (sizes.size() == 3) sizes.insert(sizes.begin() + 2, 1);
  return {sizes, contiguous_strides(sizes)};
}

}  // namespace

std::uint32_t blas_alignment(const void* first, DType dtype, Index leading, Index batch_stride) {
  const std::uint64_t bits = reinterpret_cast<std::uintptr_t>(first) |
                             std::uint64_t(leading | batch_stride) * info(dtype).size_bytes | 256;
  return bits & -bits;
}

DnnConvolution::DnnConvolution(const ops::Convolution& geometry)
    : x(contiguous_image(geometry.x)),
      w(contiguous_image(geometry.w)),
      y(contiguous_image(geometry.y)) {
  for (const ops::Window& window : std::span(geometry.windows.axes).last(x.sizes.size() - 2)) {
    stride.push_back(window.stride);
    padding.push_back(window.padding);
    dilation.push_back(window.dilation);
  }
}

std::optional<DnnLayout> attention_layout(const Array& tensor) {
  const Sizes batch = ops::batch_of(tensor.sizes);
  const bool has_heads = batch.size() > 1;
  const Walk<1> outer = kernels::walk(batch.first(batch.size() - has_heads), tensor.strides);
  DnnLayout layout{
      {outer.count, has_heads ? batch.back() : 1, tensor.size_back(2), tensor.size_back(1)},
      {outer.step()[0], has_heads ? tensor.stride_back(3) : 0, tensor.stride_back(2), 1}};
  if (outer.rank > 1 || tensor.stride_back(1) != 1 ||
      std::max(layout.sizes[0], layout.sizes[1]) > kMaxAttentionBatch) {
    return std::nullopt;
  }
  // Its kernels move 16 bytes at a time, and don't check that they can.
  const Index unit = 16 / info(tensor.dtype).size_bytes;
  for (int axis = 2; axis >= 0; --axis) {
    Index& stride = layout.strides[axis];
    if (layout.sizes[axis] == 1) stride = layout.sizes[axis + 1] * layout.strides[axis + 1];
    if (stride < layout.sizes[3] || stride % unit != 0) return std::nullopt;
  }
  return layout.sizes[3] % unit == 0 ? std::optional(layout) : std::nullopt;
}

}  // namespace teletensor::gpu
