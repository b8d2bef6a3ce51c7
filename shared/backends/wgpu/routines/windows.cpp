// These routines pool and interpolate, and find the gradients of that.

#include <numeric>

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

using ops::Sampling;
using ops::Window;

// As kernels::Taps divides: in the type of the arithmetic, but always in float for the nearest.
double ratio_of(const Window& window, DType dtype) {
  const Index ends = window.align_corners ? 1 : 0;
  if (window.output == ends) return 0;
  if (dtype == DType::kF64 && window.sampling != Sampling::kNearest)
    return double(window.input - ends) / double(window.output - ends);
  return float(window.input - ends) / float(window.output - ends);
}

Dispatch& with_windows(Dispatch& dispatch, const ops::Windows& windows, DType dtype) {
  // In the order of Sampling.
  constexpr std::array kTaps = {"nearest_taps", "linear_taps", "cubic_taps", "sliding_taps",
                                "adaptive_taps"};
  const Window& last = windows.axes[2];
  for (int axis = 0; axis < 3; ++axis)
    dispatch.real(concat("ratio", axis), ratio_of(windows.axes[axis], dtype));
  return dispatch.choose("TAPS", kTaps.at(std::size_t(last.sampling)))
      .integers("inputs", each_axis(windows, &Window::input))
      .integers("outputs", each_axis(windows, &Window::output))
      .integers("kernels", each_axis(windows, &Window::kernel))
      .integers("window_steps", each_axis(windows, &Window::stride))
      .integers("paddings", each_axis(windows, &Window::padding))
      .integers("dilations", each_axis(windows, &Window::dilation))
      .integer("counts_padding", last.count_padding ? 1 : 0)
      .integer("aligns_corners", last.align_corners ? 1 : 0);
}

}  // namespace

std::array<Index, 3> spatial(Sizes values, Index absent) {
  std::array<Index, 3> three = {absent, absent, absent};
  std::ranges::copy_backward(values.subspan(2), three.end());
  return three;
}

std::array<Index, 3> each_axis(const ops::Windows& windows, Index Window::* field) {
  for (const Window& window : windows.axes) {
    if (window.input + (2 * window.padding) + (window.kernel * window.dilation) + window.stride >
        kMostElements) {
      throw Error(ErrorKind::kUnsupported,
                  "on a wgpu device a padded input and its window may span ", kMostElements,
                  " positions; use a smaller padding, stride or dilation");
    }
  }
  return {windows.axes[0].*field, windows.axes[1].*field, windows.axes[2].*field};
}

void plan_pooling(Plan& plan, const ops::Windows& windows) {
  const Array x = plan.input(0);
  const Array y = plan.output();
  const Array found = plan.output(1);
  const std::array<Index, 3> sizes = spatial(y.sizes, 1);
  const Walk places = walk_of(Shape{y.sizes[0], y.sizes[1], sizes[0], sizes[1], sizes[2]},
                              {{x.strides[0], x.strides[1], 0, 0, 0},
                               kernels::position_along(2, 5),
                               kernels::position_along(3, 5),
                               kernels::position_along(4, 5)});
  with_windows(plan.add("pool_windows", y.dtype), windows, y.dtype)
      .read("x", x)
      .write("y", y)
      .write("found", found)
      .walk("places", places)
      .integers("image_steps", spatial(x.strides, 0))
      .integer("first_axis", 5 - Index(x.rank()))
      .choose("SEARCHES", found.place.has_value())
      .for_each(y.count());
}

// A window's weights are products of those along each axis, so the axes can go one at a time. Those
// that shrink go first, which keeps the scratch no larger than the op's own tensors.
void plan_spreading(Plan& plan, const ops::Windows& windows) {
  const Array result = plan.output();
  Array from = plan.input(0);
  std::vector<std::size_t> axes(result.rank() - 2);
  std::iota(axes.begin(), axes.end(), 2);
  std::ranges::stable_partition(
      axes, [&](std::size_t axis) { return result.sizes[axis] < from.sizes[axis]; });
  for (const std::size_t axis : axes) {
    const Shape sizes = with_axis(from.sizes, axis, result.sizes[axis]);
    const Array to = axis == axes.back() ? result : plan.scratch(result.dtype, sizes);
    with_windows(generate(plan, to, to.dtype, "spread_element"), windows, to.dtype)
        .read("x", from)
        .walk("places",
              walk_of(sizes, {with_axis(from.strides, axis, 0),
                              kernels::position_along(axis, sizes.size())}),
              false)
        .integer("axis", Index(axis + 3 - sizes.size()))
        .integer("x_step", from.strides[axis])
        .for_each(to.count());
    from = to;
  }
}

}  // namespace teletensor::wgpu
