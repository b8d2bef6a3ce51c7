// These ops slide a window over images: tensors of [batch, channels] and one to three spatial axes.
#pragma once

#include "shared/ops/core/op.h"

namespace teletensor::ops {

// Bounds spatial sizes and windows, so that a product of two can't overflow.
inline constexpr std::int64_t kMaxSpatialSize = (std::int64_t{1} << 31) - 1;

// How an output position maps to input positions. The first three are `interpolate`'s modes.
enum class Sampling : std::uint8_t { kNearest, kLinear, kCubic, kSliding, kAdaptive };

// The geometry of one spatial axis.
struct Window {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
  Sampling sampling = Sampling::kSliding;
  bool align_corners = false;
  bool count_padding = false;
};

// Always three, of which the leading ones are trivial for fewer spatial axes.
struct Windows {
  Window axes[3];
};

// The three ops of a convolution y = conv(x, w) each find one of its tensors from the other two,
// and share their last four arguments. This is all three tensors' geometry.
struct Convolution {
  std::int64_t batch;
  std::int64_t groups;
  std::int64_t inputs_per_group;
  std::int64_t outputs_per_group;
  Windows windows;
  Shape x, w, y;
};

// Each op's `geometry` checks its arguments.

struct Conv {
  static Convolution geometry(const Arguments& call);
  static Layouts shape(const Arguments& call, DType dtype) {
    return {contiguous_layout(dtype, geometry(call).y)};
  }
  static constexpr OpInfo info{
      "conv", "data x, data w, data? bias, int[] stride, int[] padding, int[] dilation, int groups",
      kFloats, shape,
      "The cross-correlation of `x` with weights of [outputs, inputs / groups, kernel...]."};
};

struct ConvTranspose {
  static Convolution geometry(const Arguments& call);
  static Layouts shape(const Arguments& call, DType dtype) {
    return {contiguous_layout(dtype, geometry(call).x)};
  }
  static constexpr OpInfo info{
      "conv_transpose",
      "data y, data w, int[] size, int[] stride, int[] padding, int[] dilation, int groups",
      kFloats, shape, "The gradient of conv's `x`, which has that spatial size."};
};

struct ConvWeightGradient {
  static Convolution geometry(const Arguments& call);
  static Layouts shape(const Arguments& call, DType dtype) {
    return {contiguous_layout(dtype, geometry(call).w)};
  }
  static constexpr OpInfo info{
      "conv_weight_gradient",
      "data x, data y, int[] kernel, int[] stride, int[] padding, int[] dilation, int groups",
      kFloats, shape, "The gradient of conv's `w`."};
};

// `image` with the spatial sizes that the windows have on one side.
Shape resized(const Shape& image, const Windows& windows, std::int64_t Window::* side);

template <class Op>
Layouts resampled(const Arguments& call, DType dtype) {
  const Shape& x = call.sizes(0);
  return {contiguous_layout(dtype, resized(x, Op::geometry(call, x), &Window::output))};
}

template <class Op>
Layouts resampled_with_indices(const Arguments& call, DType dtype) {
  const Layout values = resampled<Op>(call, dtype).front();
  return {values, contiguous_layout(DType::kI64, values.sizes())};
}

// The gradient of an op that is linear in `x` takes the same arguments, with the result's gradient
// in place of `x` and the shape of `x` added last.
template <class Op>
struct GradientOf {
  using Forward = Op;
  static Layouts shape(const Arguments& call, DType dtype) {
    const Shape& x = call.integers(call.count() - 1);
    require(resized(x, Op::geometry(call, x), &Window::output) == call.sizes(0), call.tensor(0),
            " is not the gradient of a result for ", Listed{x});
    return {contiguous_layout(dtype, x)};
  }
  // It sums into its result, which 16 bits would round at every step.
  static constexpr DTypes kWide = {DType::kF32, DType::kF64};
};

struct MaxPool {
  static Windows geometry(const Arguments& call, const Shape& x);
  static constexpr OpInfo info{
      "max_pool",
      "data x, int[] kernel, int[] stride, int[] padding, bool ceil_mode, int[] dilation", kFloats,
      resampled_with_indices<MaxPool>,
      "Each window's largest, and its index in the flattened channel."};
};

struct AdaptiveMaxPool {
  static Windows geometry(const Arguments& call, const Shape& x);
  static constexpr OpInfo info{"adaptive_max_pool", "data x, int[] size", kFloats,
                               resampled_with_indices<AdaptiveMaxPool>,
                               "max_pool, with windows that give that size."};
};

struct AvgPool {
  static Windows geometry(const Arguments& call, const Shape& x);
  static constexpr OpInfo info{
      "avg_pool",
      "data x, int[] kernel, int[] stride, int[] padding, bool ceil_mode, bool count_padding",
      kFloats, resampled<AvgPool>, "Each window's mean."};
};

struct AvgPoolGradient : GradientOf<AvgPool> {
  static constexpr OpInfo info{"avg_pool_gradient",
                               "data y, int[] kernel, int[] stride, int[] padding, bool ceil_mode, "
                               "bool count_padding, int[] shape",
                               kWide, shape, "The gradient of avg_pool."};
};

struct AdaptiveAvgPool : AdaptiveMaxPool {
  static constexpr OpInfo info{"adaptive_avg_pool", "data x, int[] size", kFloats,
                               resampled<AdaptiveMaxPool>,
                               "avg_pool, with windows that give that size."};
};

struct AdaptiveAvgPoolGradient : GradientOf<AdaptiveAvgPool> {
  static constexpr OpInfo info{"adaptive_avg_pool_gradient", "data y, int[] size, int[] shape",
                               kWide, shape, "The gradient of adaptive_avg_pool."};
};

struct Interpolate {
  static Windows geometry(const Arguments& call, const Shape& x);
  static constexpr OpInfo info{"interpolate", "data x, int[] size, int mode, bool align_corners",
                               kFloats, resampled<Interpolate>,
                               "Resizes. The modes are 0 nearest, 1 linear and 2 cubic."};
};

struct InterpolateGradient : GradientOf<Interpolate> {
  static constexpr OpInfo info{"interpolate_gradient",
                               "data y, int[] size, int mode, bool align_corners, int[] shape",
                               kWide, shape, "The gradient of interpolate."};
};

inline constexpr OpList<Conv, ConvTranspose, ConvWeightGradient, MaxPool, AdaptiveMaxPool, AvgPool,
                        AvgPoolGradient, AdaptiveAvgPool, AdaptiveAvgPoolGradient, Interpolate,
                        InterpolateGradient>
    kWindowOps;

}  // namespace teletensor::ops
