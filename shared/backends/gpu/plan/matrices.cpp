#include "shared/backends/gpu/plan/matrices.h"

#include <limits>

#include "shared/ops/core/neural.h"

namespace teletensor::gpu {
namespace {

constexpr Index kMaxBlasSize = std::numeric_limits<std::int32_t>::max();
// More calls than this cost more than a copy that lets one call do.
constexpr Index kMaxBlasCalls = 4;

// The stride of an axis of size 1 may be anything.
std::optional<BlasMatrix> column_major(Index rows, Index row_stride, Index columns,
                                       Index column_stride, bool transposed) {
  const Index leading = columns == 1 ? rows : column_stride;
  if ((rows != 1 && row_stride != 1) || leading < rows || std::max(leading, columns) > kMaxBlasSize)
    return std::nullopt;
  return BlasMatrix{rows, columns, leading, transposed};
}

}  // namespace

std::optional<BlasMatrix> blas_transpose_of(const Array& matrices) {
  const Index height = matrices.size_back(2);
  const Index width = matrices.size_back(1);
  const Index down = matrices.stride_back(2);
  const Index across = matrices.stride_back(1);
  const std::optional<BlasMatrix> plain = column_major(width, across, height, down, false);
  return plain ? plain : column_major(height, down, width, across, true);
}

Walk<3> product_batches(const Array& a, const Array& b, const Array& result) {
  return kernels::walk(ops::batch_of(result.sizes), result.strides, a.strides, b.strides);
}

bool needs_packing(const Array& operand, const Array& result) {
  const Walk<3> batches = product_batches(operand, operand, result);
  return !blas_transpose_of(operand) ||
         batches.count / batches.sizes[batches.rank - 1] > kMaxBlasCalls;
}

}  // namespace teletensor::gpu
