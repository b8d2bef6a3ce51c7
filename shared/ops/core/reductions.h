// These ops combine or order the elements along axes.
#pragma once

#include "shared/ops/core/arithmetic.h"
#include "shared/ops/core/op.h"

namespace teletensor::ops {

// Argument `i` as a flag for each axis of `of`.
inline std::vector<bool> chosen_axes(const Arguments& call, std::size_t i, const Layout& of) {
  std::vector<bool> chosen(of.sizes().size());
  for (const std::int64_t axis : call.integers(i)) {
    require(axis >= 0 && axis < std::ssize(chosen) && !chosen[axis], Listed{call.integers(i)},
            " are not distinct axes of ", of);
    chosen[axis] = true;
  }
  return chosen;
}

inline Layouts without_axes(const Arguments& call, DType dtype) {
  const std::vector<bool> reduced = chosen_axes(call, 1, call.tensor(0));
  Shape sizes;
  for (std::size_t axis = 0; axis < reduced.size(); ++axis) {
    if (!reduced[axis]) sizes.push_back(call.sizes(0)[axis]);
  }
  return {contiguous_layout(dtype, std::move(sizes))};
}

inline void require_elements(const Layout& x, std::size_t axis) {
  require(x.sizes()[axis] > 0, "axis ", axis, " of ", x, " is empty, so there is none to choose");
}

inline Layouts without_filled_axes(const Arguments& call, DType dtype) {
  Layouts outputs = without_axes(call, dtype);
  for (const std::int64_t axis : call.integers(1)) require_elements(call.tensor(0), axis);
  return outputs;
}

inline Layouts index_per_fiber(const Arguments& call, DType /*dtype*/) {
  const std::size_t axis = call.axis(1, call.tensor(0));
  require_elements(call.tensor(0), axis);
  return {contiguous_layout(DType::kI64, without_axis(call.sizes(0), axis))};
}

inline Layouts same_along_axis(const Arguments& call, DType dtype) {
  call.axis(1, call.tensor(0));
  return {contiguous_layout(dtype, call.sizes(0))};
}

inline Layouts indices_along_axis(const Arguments& call, DType /*dtype*/) {
  return same_along_axis(call, DType::kI64);
}

inline constexpr std::string_view kOverAxes = "data x, int[] axes";
inline constexpr std::string_view kAlongAxis = "data x, int axis";

// A reduction or a scan folds its elements with `combine`. `kIdentity` is the fold of none.

struct Sum {
  static constexpr OpInfo info{"sum", kOverAxes, kNumbers, without_axes, "The sum."};
  static constexpr int kIdentity = 0;
  template <class T>
  TT_HOST_DEVICE static T combine(T a, T b) {
    return plus(a, b);
  }
};

struct Mean : Sum {
  static constexpr OpInfo info{"mean", kOverAxes, kFloats, without_axes, "The mean; NaN of none."};
};

struct Prod {
  static constexpr OpInfo info{"prod", kOverAxes, kNumbers, without_axes, "The product."};
  static constexpr int kIdentity = 1;
  template <class T>
  TT_HOST_DEVICE static T combine(T a, T b) {
    return times(a, b);
  }
};

struct Max {
  static constexpr OpInfo info{"max", kOverAxes, kCoreDTypes, without_filled_axes,
                               "The largest; NaN if any is."};
  template <class T>
  TT_HOST_DEVICE static T combine(T a, T b) {
    return larger(a, b);
  }
};

struct Min {
  static constexpr OpInfo info{"min", kOverAxes, kCoreDTypes, without_filled_axes,
                               "The smallest; NaN if any is."};
  template <class T>
  TT_HOST_DEVICE static T combine(T a, T b) {
    return smaller(a, b);
  }
};

struct Cumsum : Sum {
  static constexpr OpInfo info{"cumsum", kAlongAxis, kNumbers, same_along_axis, "Running sums."};
};

struct Cumprod : Prod {
  static constexpr OpInfo info{"cumprod", kAlongAxis, kNumbers, same_along_axis,
                               "Running products."};
};

// A search moves from its `best` so far to each `next` that `replaces` it.

struct Argmax {
  static constexpr OpInfo info{"argmax", kAlongAxis, kCoreDTypes, index_per_fiber,
                               "The index of the first NaN, or else of the first largest."};
  template <class T>
  TT_HOST_DEVICE static auto replaces(T next, T best) {
    return !is_nan(best) && (is_nan(next) || next > best);
  }
};

struct Argmin {
  static constexpr OpInfo info{"argmin", kAlongAxis, kCoreDTypes, index_per_fiber,
                               "The index of the first NaN, or else of the first smallest."};
  template <class T>
  TT_HOST_DEVICE static auto replaces(T next, T best) {
    return !is_nan(best) && (is_nan(next) || next < best);
  }
};

struct CumArgmax {
  static constexpr OpInfo info{"cum_argmax", kAlongAxis, kCoreDTypes, indices_along_axis,
                               "The index of the last NaN so far, or else of the last largest."};
  template <class T>
  TT_HOST_DEVICE static auto replaces(T next, T best) {
    return is_nan(next) || next >= best;
  }
};

struct CumArgmin {
  static constexpr OpInfo info{"cum_argmin", kAlongAxis, kCoreDTypes, indices_along_axis,
                               "The index of the last NaN so far, or else of the last smallest."};
  template <class T>
  TT_HOST_DEVICE static auto replaces(T next, T best) {
    return is_nan(next) || next <= best;
  }
};

struct Argsort {
  static Layouts shape(const Arguments& call, DType /*dtype*/) {
    const std::size_t axis = call.axis(1, call.tensor(0));
    const std::int64_t count = call.integer(2);
    require(count >= 0 && count <= call.sizes(0)[axis], "can't take ", count,
            " elements along axis ", axis, " of ", call.tensor(0));
    return {contiguous_layout(DType::kI64, with_axis(call.sizes(0), axis, count))};
  }
  static constexpr OpInfo info{"argsort", "data x, int axis, int count, bool descending",
                               kCoreDTypes, shape,
                               "The first `count` indices of a stable sort. NaN is the largest."};
};

inline constexpr OpList<Sum, Mean, Prod, Max, Min, Cumsum, Cumprod, Argmax, Argmin, CumArgmax,
                        CumArgmin, Argsort>
    kReductionOps;

}  // namespace teletensor::ops
