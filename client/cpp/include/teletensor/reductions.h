// These ops work along axes. Sums and products of integers and bools are int64, or uint64 for that
// dtype.
#pragma once

#include "teletensor/tensor.h"

namespace teletensor {

// One axis, several as in {0, 2}, or by default all.
struct Axes {
  Axes() = default;
  Axes(std::int64_t axis) : values{axis} {}
  Axes(std::initializer_list<std::int64_t> axes) : values(axes) {}
  Axes(Shape axes) : values(std::move(axes)) {}

  Shape values;
};

struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

TELETENSOR_API Tensor sum(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);
TELETENSOR_API Tensor mean(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);
TELETENSOR_API Tensor prod(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);
// Equal extremes share the gradient.
TELETENSOR_API Tensor max(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);
TELETENSOR_API Tensor min(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);
TELETENSOR_API Tensor any(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);
TELETENSOR_API Tensor all(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);
// Divides by the count less the correction.
TELETENSOR_API Tensor var(const Tensor& x, const Axes& axes = {}, bool keep_axes = false,
                          std::int64_t correction = 1);
TELETENSOR_API Tensor logsumexp(const Tensor& x, const Axes& axes = {}, bool keep_axes = false);

// With no axis, the index is into the flattened tensor.
TELETENSOR_API Tensor argmax(const Tensor& x, std::optional<std::int64_t> axis = {},
                             bool keep_axis = false);
TELETENSOR_API Tensor argmin(const Tensor& x, std::optional<std::int64_t> axis = {},
                             bool keep_axis = false);

TELETENSOR_API Tensor cumsum(const Tensor& x, std::int64_t axis);
TELETENSOR_API Tensor cumprod(const Tensor& x, std::int64_t axis);
TELETENSOR_API ValuesAndIndices cummax(const Tensor& x, std::int64_t axis);
TELETENSOR_API ValuesAndIndices cummin(const Tensor& x, std::int64_t axis);

// Sorts are stable, and NaN is the largest value.
TELETENSOR_API Tensor argsort(const Tensor& x, std::int64_t axis = -1, bool descending = false);
TELETENSOR_API ValuesAndIndices sort(const Tensor& x, std::int64_t axis = -1,
                                     bool descending = false);
TELETENSOR_API ValuesAndIndices topk(const Tensor& x, std::int64_t k, std::int64_t axis = -1,
                                     bool largest = true);

}  // namespace teletensor
