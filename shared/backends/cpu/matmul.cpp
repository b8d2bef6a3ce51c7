#include "shared/backends/cpu/matmul.h"

#include <omp.h>

#include <algorithm>

#include "shared/backends/cpu/routines.h"

namespace teletensor::cpu {
namespace {

void multiply_here(const Matrix& a, const Matrix& b, const Matrix& y) {
  const bool by_rows = b.by_rows() && (b.columns > 1 || !b.transposed().by_rows());
  Simd::get().multiply(
      b.dtype, by_rows)({a.data, a.row_stride, b.data, by_rows ? b.row_stride : b.column_stride,
                         y.data, y.row_stride, y.rows, a.columns, y.columns});
}

// Threads take tiles of the result.
void multiply_tiles(const Matrix& a, const Matrix& b, const Matrix& y, Index height, Index width) {
  const Index across = divide_up(y.columns, width);
  divide(divide_up(y.rows, height) * across,
         std::min(height, y.rows) * std::min(width, y.columns) * a.columns / 4,
         [&](Index begin, Index end) {
           for (Index tile = begin; tile < end; ++tile) {
             const Index row = tile / across * height;
             const Index column = tile % across * width;
             const Matrix part = y.part(row, std::min(height, y.rows - row), column,
                                        std::min(width, y.columns - column));
             multiply_here(a.part(row, part.rows, 0, a.columns),
                           b.part(0, b.rows, column, part.columns), part);
           }
         });
}

// Threads take slabs of b's rows, so each reads one stretch of memory, and their sums are added.
void multiply_slabs(const Matrix& a, const Matrix& b, const Matrix& y, Index depth) {
  const Index slabs = divide_up(b.rows, depth);
  const Index size = y.rows * y.columns;
  const auto sums = allocate_array<float>(slabs * size);
  divide(slabs, depth * size / 4, [&](Index begin, Index end) {
    for (Index slab = begin; slab < end; ++slab) {
      const Index count = std::min(depth, b.rows - (slab * depth));
      multiply_here(a.part(0, a.rows, slab * depth, count),
                    b.part(slab * depth, count, 0, b.columns),
                    {reinterpret_cast<char*>(&sums[slab * size]), DType::kF32, y.rows, y.columns,
                     y.columns, 1});
    }
  });
  const Simd::Binary add = Simd::get().binary("add");
  for (Index row = 0; row < y.rows; ++row) {
    auto* const total = reinterpret_cast<float*>(y.data) + (row * y.row_stride);
    for (Index slab = 1; slab < slabs; ++slab)
      add(slab == 1 ? &sums[row * y.columns] : total, &sums[(slab * size) + (row * y.columns)],
          total, y.columns);
  }
}

void multiply_batches(const Frame& frame) {
  const Array& result = frame.outputs[0];
  const bool few = result.size_back(2) <= kFewRows;
  const DType real = result.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
  const Matrix right = Matrix::in(frame.array(1), 0);
  const Staged a(frame.array(0), real, Matrix::in(frame.array(0), 0).by_rows(),
                 Staged::kBatchedInput);
  const Staged b(frame.array(1), few ? result.dtype : real,
                 right.by_rows() || (few && right.transposed().by_rows()), Staged::kBatchedInput);
  const Staged y(result, real, true, Staged::kResult);
  const auto batch = kernels::walk(ops::batch_of(result.sizes), a->strides, b->strides, y->strides);
  const auto run = [&](Index begin, Index end) {
    batch.points(begin, end, [&](kernels::Offsets<3> at) {
      multiply(Matrix::in(*a, at[0]), Matrix::in(*b, at[1]), Matrix::in(*y, at[2]));
    });
  };
  // A batch that can't occupy the threads evenly leaves them to each product.
  const Index threads = omp_get_max_threads();
  if (batch.count % threads == 0 || batch.count > 4 * threads) {
    divide(batch.count,
           result.size_back(2) * result.size_back(1) *
               std::min<Index>(divide_up(a->size_back(1), 8), 1024),
           run);
  } else {
    run(0, batch.count);
  }
  y.commit();
}

}  // namespace

void multiply(const Matrix& a, const Matrix& b, const Matrix& y) {
  constexpr Index kSlabDepth = 96;
  if (y.rows > kFewRows) return multiply_tiles(a, b, y, 96, 256);
  if (!b.by_rows() || b.columns == 1) return multiply_tiles(a, b, y, kFewRows, 64);
  if (b.rows > kSlabDepth && y.dtype == DType::kF32) return multiply_slabs(a, b, y, kSlabDepth);
  multiply_tiles(a, b, y, kFewRows, 1024);
}

Routine matmul_routine(const ops::CheckedCall& call, const Frame& shapes) {
  if (!is<ops::Matmul>(call) || !kFloats.contains(call.dtype) || shapes.array(0).size_back(1) == 0)
    return {};
  return multiply_batches;
}

}  // namespace teletensor::cpu
