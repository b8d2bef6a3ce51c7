// This is arithmetic on shapes. Whatever could overflow is checked, and throws.
#pragma once

#include <cstdint>
#include <span>

#include "shared/tensor/layout.h"
#include "shared/tensor/small_float.h"

namespace teletensor {

using Sizes = std::span<const std::int64_t>;

std::int64_t checked_add(std::int64_t a, std::int64_t b);
std::int64_t checked_multiply(std::int64_t a, std::int64_t b);

// Of a count that is not negative.
TT_HOST_DEVICE constexpr std::int64_t divide_up(std::int64_t count, std::int64_t by) {
  return (count / by) + (count % by != 0 ? 1 : 0);
}

// Refuses negative sizes, and a shape that would overflow if its zeros were ones.
std::int64_t count_elements(Sizes sizes);

Shape contiguous_strides(Sizes sizes);
Layout contiguous_layout(DType dtype, Shape sizes);
bool is_contiguous(Sizes sizes, Sizes strides);

// The shape that both stretch to.
Shape broadcast_shapes(Sizes a, Sizes b);

// The strides that show a tensor in the shape `target`, which it must broadcast to.
Shape broadcast_strides(Sizes sizes, Sizes strides, Sizes target);

// "an axis of size 3 has no index", which every backend follows with the index that it has met.
std::string describe_bad_index(std::int64_t axis_size);

// Copies, changed along one axis.
Shape without_axis(Sizes sizes, std::size_t axis);
Shape with_axis(Sizes sizes, std::size_t axis, std::int64_t value);

}  // namespace teletensor
