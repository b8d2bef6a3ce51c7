// A convolution and its two gradients are products of matrices, with a batch for each group. The
// right matrix is the patches of an image, which are read where they lie.

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

using Three = std::array<Index, 3>;
using ops::Window;

// Over [count, depth, height, width]. It gives an offset, and then the three coordinates.
Walk box_walk(Index count, Index stride, Three sizes, Three steps) {
  return walk_of(
      Shape{count, sizes[0], sizes[1], sizes[2]},
      {{stride, 0, 0, 0}, {0, steps[0], 0, 0}, {0, 0, steps[1], 0}, {0, 0, 0, steps[2]}});
}

// Over `count` along one of the array's first two axes, and then its spatial ones.
Walk image_walk(const Array& array, std::size_t axis, Index count) {
  return walk_of(with_axis(without_axis(array.sizes, 1 - axis), 0, count),
                 {without_axis(array.strides, 1 - axis)});
}

Three negated(Three values) { return {-values[0], -values[1], -values[2]}; }

struct Patches {
  void operator()(Dispatch& dispatch, bool is_unrolled) const {
    const Three padding = each_axis(windows, &Window::padding);
    dispatch.choose("RIGHT", "patch_right")
        .choose("TRANSPOSES", transposes)
        .read("b", image)
        .walk("patch_rows", rows, is_unrolled)
        .walk("patch_columns", columns, is_unrolled)
        .integers("shifts", transposes ? padding : negated(padding))
        .integers("window_steps", each_axis(windows, &Window::stride))
        .integers("image_sizes", spatial(image.sizes, 1))
        .integers("image_steps", spatial(image.strides, 0));
  }

  Array image;
  ops::Windows windows;
  Walk rows;
  Walk columns;
  bool transposes = false;
};

// The taps of each channel of a group of `x`, and the places where they are laid.
std::pair<Walk, Walk> windows_in(const Array& x, const ops::Convolution& geometry) {
  const ops::Windows& windows = geometry.windows;
  return {box_walk(geometry.inputs_per_group, x.strides[1], each_axis(windows, &Window::kernel),
                   each_axis(windows, &Window::dilation)),
          box_walk(geometry.batch, x.strides[0], each_axis(windows, &Window::output),
                   each_axis(windows, &Window::stride))};
}

Walk groups_of(const ops::Convolution& geometry, Index left, Index right, Index result,
               Index bias = 0) {
  return walk_of(Shape{geometry.groups}, {{left}, {right}, {result}, {bias}});
}

}  // namespace

void plan_op(ops::Conv /*op*/, Plan& plan) {
  const ops::Convolution geometry = ops::Conv::geometry(plan.arguments());
  const Array x = plan.input(0);
  const Array w = plan.input(1);
  const Array bias = plan.input(2);
  const Array y = plan.output();
  const Index inputs = geometry.inputs_per_group;
  const Index outputs = geometry.outputs_per_group;
  const auto [taps, places] = windows_in(x, geometry);
  multiply(plan, {.rows = outputs,
                  .columns = places.count,
                  .depth = taps.count,
                  .origins = groups_of(geometry, outputs * w.strides[0], inputs * x.strides[1],
                                       outputs * y.strides[1], outputs * bias.step()),
                  .left = w,
                  .left_row = w.strides[0],
                  .left_depths = image_walk(w, 1, inputs),
                  .bind_right = Patches{x, geometry.windows, taps, places},
                  .run = y.strides[1],
                  .run_step = y.strides[0],
                  .bias = bias});
}

void plan_op(ops::ConvTranspose /*op*/, Plan& plan) {
  const ops::Convolution geometry = ops::ConvTranspose::geometry(plan.arguments());
  const ops::Windows& windows = geometry.windows;
  const Array y = plan.input(0);
  const Array w = plan.input(1);
  const Array x = plan.output();
  const Index inputs = geometry.inputs_per_group;
  const Index outputs = geometry.outputs_per_group;
  const Walk taps = box_walk(outputs, y.strides[1], each_axis(windows, &Window::kernel),
                             negated(each_axis(windows, &Window::dilation)));
  const Walk places = box_walk(geometry.batch, y.strides[0], spatial(x.sizes, 1), {1, 1, 1});
  multiply(plan, {.rows = inputs,
                  .columns = places.count,
                  .depth = taps.count,
                  .origins = groups_of(geometry, outputs * w.strides[0], outputs * y.strides[1],
                                       inputs * x.strides[1]),
                  .left = w,
                  .left_row = w.strides[1],
                  .left_depths = image_walk(w, 0, outputs),
                  .bind_right = Patches{y, windows, taps, places, true},
                  .run = x.strides[1],
                  .run_step = x.strides[0]});
}

void plan_op(ops::ConvWeightGradient /*op*/, Plan& plan) {
  const ops::Convolution geometry = ops::ConvWeightGradient::geometry(plan.arguments());
  const Array x = plan.input(0);
  const Array y = plan.input(1);
  const Index outputs = geometry.outputs_per_group;
  const auto [taps, places] = windows_in(x, geometry);
  multiply(plan,
           {.rows = outputs,
            .columns = taps.count,
            .depth = places.count,
            .origins = groups_of(geometry, outputs * y.strides[1],
                                 geometry.inputs_per_group * x.strides[1], outputs * taps.count),
            .left = y,
            .left_row = y.strides[1],
            .left_depths = image_walk(y, 0, geometry.batch),
            .bind_right = Patches{x, geometry.windows, places, taps},
            .is_right_along_depth = true,
            .run = taps.count});
}

}  // namespace teletensor::wgpu
