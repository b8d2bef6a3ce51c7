// This multiplies two matrices with our own loops, which need no preparation.
#pragma once

#include "shared/backends/cpu/floats.h"

namespace teletensor::cpu {

// The last two axes of an array, from an offset on.
struct Matrix {
  static Matrix in(const Array& array, Index offset) {
    return {address(array, offset), array.dtype,          array.size_back(2),
            array.size_back(1),     array.stride_back(2), array.stride_back(1)};
  }

  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  Matrix part(Index row, Index row_count, Index column, Index column_count) const {
    return {data + (((row * row_stride) + (column * column_stride)) * info(dtype).size_bytes),
            dtype,
            row_count,
            column_count,
            row_stride,
            column_stride};
  }

  // Whether each row's elements are consecutive, and the rows don't overlap.
  bool by_rows() const {
    return (column_stride == 1 || columns == 1) && (row_stride >= columns || rows == 1);
  }
  Index leading() const { return rows == 1 ? columns : row_stride; }

  char* data;
  DType dtype;
  Index rows, columns, row_stride, column_stride;
};

// Up to this many rows, a product is bound by reading b, and rearranging b first can't pay.
inline constexpr Index kFewRows = 4;

// None is empty. a and y are by rows, and both float32 or both float64. b is by rows or by columns,
// and has their dtype or 16-bit floats. With more than a few rows it is much faster if b is by
// rows.
void multiply(const Matrix& a, const Matrix& b, const Matrix& y);

}  // namespace teletensor::cpu
