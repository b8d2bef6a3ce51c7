// A strided-batched product by its definition, for the simulated BLAS libraries.
#pragma once

#include "tests/gpu/simulator/machine.h"
#include "tests/gpu/simulator/values.h"

namespace teletensor::simulator {

// A batch of column-major matrices.
struct Matrix {
  // The sizes are the batch, the rows and the columns, as they are stored.
  Matrix(const void* first, DType dtype, Shape stored, std::int64_t leading, std::int64_t stride,
         bool transposed)
      : values{const_cast<void*>(first), dtype},
        sizes(std::move(stored)),
        strides{stride, 1, leading} {
    require(leading >= sizes[1], "a leading dimension covers the rows");
    require(sizes[0] <= 65535, "a batch fits a grid");
    require_on_gpu(first, Layout(dtype, sizes, strides).extent_bytes());
    if (!transposed) return;
    std::swap(sizes[1], sizes[2]);
    std::swap(strides[1], strides[2]);
  }

  std::int64_t at(std::int64_t item, std::int64_t row, std::int64_t column) const {
    return (item * strides[0]) + (row * strides[1]) + (column * strides[2]);
  }

  Values values;
  Shape sizes, strides;
};

// Returns whether it is in the stream.
inline bool enqueue_product(const Matrix& a, const Matrix& b, const Matrix& d, const void* alpha,
                            const void* beta, DType scale, Stream stream) {
  require(Values{const_cast<void*>(alpha), scale}[0] == 1 &&
              Values{const_cast<void*>(beta), scale}[0] == 0,
          "the factors are 1 and 0, in the scale's type");
  require(a.sizes == Shape{d.sizes[0], d.sizes[1], b.sizes[1]} &&
              b.sizes == Shape{d.sizes[0], a.sizes[2], d.sizes[2]},
          "a product's sizes agree");
  const auto work = [a, b, d] {
    each_position(d.sizes, [&](const Shape& at) {
      double total = 0;
      for (std::int64_t k = 0; k < a.sizes[2]; ++k)
        total += a.values[a.at(at[0], at[1], k)] * b.values[b.at(at[0], k, at[2])];
      d.values.set(d.at(at[0], at[1], at[2]), total);
    });
  };
  return enqueue(stream, work) == VENDOR(Success);
}

}  // namespace teletensor::simulator
