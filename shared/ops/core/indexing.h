// These ops rearrange elements in ways that a view can't.
#pragma once

#include "shared/ops/core/reductions.h"

namespace teletensor::ops {

struct Flip {
  static Layouts shape(const Arguments& call, DType dtype) {
    chosen_axes(call, 1, call.tensor(0));
    return {contiguous_layout(dtype, call.sizes(0))};
  }
  static constexpr OpInfo info{"flip", kOverAxes, kCoreDTypes, shape, "Reverses those axes."};
};

struct Concatenate {
  static Layouts shape(const Arguments& call, DType dtype) {
    const Layout& first = call.list(0).front().layout();
    const std::size_t axis = call.axis(1, first);
    std::int64_t total = 0;
    for (const Argument& part : call.list(0)) {
      const Shape& sizes = part.layout().sizes();
      require(sizes.size() == first.sizes().size() &&
                  without_axis(sizes, axis) == without_axis(first.sizes(), axis),
              first, " and ", part.layout(), " may differ only along axis ", axis);
      total = checked_add(total, sizes[axis]);
    }
    return {contiguous_layout(dtype, with_axis(first.sizes(), axis, total))};
  }
  static constexpr OpInfo info{"concatenate", "data[] parts, int axis", kCoreDTypes, shape,
                               "The parts end to end."};
};

inline void check_indices(const Arguments& call) {
  const Layout& x = call.tensor(0);
  const Layout& indices = call.tensor(2);
  const std::size_t axis = call.axis(1, x);
  require_dtype(indices, {DType::kI64}, "the indices");
  require(indices.sizes().size() == x.sizes().size(), "the indices ", indices,
          " need as many axes as ", x);
  for (std::size_t other = 0; other < x.sizes().size(); ++other) {
    require(other == axis || indices.sizes()[other] <= x.sizes()[other], "the indices ", indices,
            " are larger than ", x, " along axis ", other);
  }
}

struct Gather {
  static Layouts shape(const Arguments& call, DType dtype) {
    check_indices(call);
    return {contiguous_layout(dtype, call.sizes(2))};
  }
  static constexpr OpInfo info{
      "gather", "data x, int axis, tensor indices", kCoreDTypes, shape,
      "For each index, that element along the axis. One out of range is an error."};
};

struct Scatter {
  static Layouts shape(const Arguments& call, DType dtype) {
    check_indices(call);
    require(call.sizes(3) == call.sizes(2), "the values ", call.tensor(3),
            " need the shape of the indices ", call.tensor(2));
    return {contiguous_layout(dtype, call.sizes(0))};
  }
  static constexpr OpInfo info{"scatter", "data x, int axis, tensor indices, data values, bool add",
                               kCoreDTypes, shape,
                               "A copy of `x` with each value put at, or added to, its index."};
};

inline constexpr OpList<Flip, Concatenate, Gather, Scatter> kIndexingOps;

}  // namespace teletensor::ops
