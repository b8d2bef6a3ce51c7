#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {
namespace {

// Spatial sizes and a window that fits them.
struct Geometry {
  Geometry(Draw& draw, std::int64_t axes, bool dilated) {
    const std::int64_t room = draw.flavour == Flavour::kLarge ? 36 / axes / axes : 3;
    for (std::int64_t axis = 0; axis < axes; ++axis) {
      kernel.push_back(draw.between(1, 3));
      stride.push_back(draw.between(1, 3));
      dilation.push_back(dilated ? draw.between(1, 2) : 1);
      padding.push_back(draw.between(0, kernel.back() / 2));
      size.push_back((dilation.back() * (kernel.back() - 1)) + 1 + draw.between(0, room));
      other_size.push_back(draw.between(1, 7));
    }
  }

  static Shape image(std::int64_t first, std::int64_t second, const Shape& spatial) {
    Shape shape = {first, second};
    shape.insert(shape.end(), spatial.begin(), spatial.end());
    return shape;
  }

  Drawn values(Draw& draw) const {
    return draw.values(image(draw.batch(), draw.between(1, 3), size));
  }

  Shape size, other_size, kernel, stride, padding, dilation;
};

Sample draw_conv(Draw& draw, std::int64_t axes, bool transposed) {
  const Geometry g(draw, axes, true);
  ConvOptions options{g.stride, g.padding, g.dilation, draw.between(1, 3), {}};
  for (const std::int64_t stride : g.stride)
    options.output_padding.push_back(transposed ? draw.between(0, stride - 1) : 0);
  const std::int64_t most = draw.flavour == Flavour::kLarge ? 20 : 3;
  const std::int64_t inputs = draw.between(1, most);
  const std::int64_t outputs = draw.between(1, most);
  const std::int64_t groups = options.groups;
  std::vector<Drawn> tensors = {
      draw.values(Geometry::image(draw.batch(), groups * inputs, g.size), -1, 1),
      draw.values(transposed ? Geometry::image(groups * inputs, outputs, g.kernel)
                             : Geometry::image(groups * outputs, inputs, g.kernel),
                  -1, 1)};
  if (draw.flag()) tensors.push_back(draw.values({groups * outputs}));
  return {tensors,
          [=](Ours in) {
            return (transposed ? conv_transpose : conv)(in[0], in[1],
                                                        in.size() > 2 ? in[2] : Tensor(), options);
          },
          [=](Theirs in) {
            return at::convolution(in[0].contiguous(), in[1].contiguous(),
                                   in.size() > 2 ? std::optional(in[2].contiguous()) : std::nullopt,
                                   g.stride, g.padding, g.dilation, transposed,
                                   options.output_padding, groups);
          }};
}

Sample draw_max_pool(Draw& draw, std::int64_t axes) {
  const Geometry g(draw, axes, true);
  const bool ceil = draw.flag();
  const auto pool = std::array{at::max_pool1d_with_indices, at::max_pool2d_with_indices,
                               at::max_pool3d_with_indices}[axes - 1];
  return {{g.values(draw)},
          [=](Ours in) {
            return max_pool_with_indices(in[0], g.kernel, {g.stride, g.padding, ceil, g.dilation});
          },
          [=](Theirs in) {
            return pool(in[0].contiguous(), g.kernel, g.stride, g.padding, g.dilation, ceil);
          }};
}

Sample draw_avg_pool(Draw& draw, std::int64_t axes) {
  const Geometry g(draw, axes, false);
  const bool ceil = draw.flag();
  const bool count = draw.flag();
  return {
      {g.values(draw)},
      [=](Ours in) {
        return avg_pool(
            in[0], g.kernel,
            {.stride = g.stride, .padding = g.padding, .ceil_mode = ceil, .count_padding = count});
      },
      [=](Theirs in) {
        if (axes == 1) return at::avg_pool1d(in[0], g.kernel, g.stride, g.padding, ceil, count);
        return (axes == 2 ? at::avg_pool2d : at::avg_pool3d)(in[0], g.kernel, g.stride, g.padding,
                                                             ceil, count, {});
      }};
}

Sample draw_adaptive(Draw& draw, std::int64_t axes, bool largest) {
  const Geometry g(draw, axes, false);
  const auto average = std::array{at::adaptive_avg_pool1d, at::adaptive_avg_pool2d,
                                  at::adaptive_avg_pool3d}[axes - 1];
  const auto maximum = std::array{at::adaptive_max_pool1d, at::adaptive_max_pool2d,
                                  at::adaptive_max_pool3d}[axes - 1];
  return {{g.values(draw)},
          [=](Ours in) {
            return (largest ? adaptive_max_pool : adaptive_avg_pool)(in[0], g.other_size);
          },
          [=](Theirs in) {
            return largest ? std::get<0>(maximum(in[0].contiguous(), g.other_size))
                           : average(in[0], g.other_size);
          }};
}

Sample draw_interpolate(Draw& draw, std::int64_t axes, Interpolation mode) {
  const Geometry g(draw, axes, false);
  const bool align = mode != Interpolation::kNearest && draw.flag();
  return {{g.values(draw)},
          [=](Ours in) { return interpolate(in[0], g.other_size, mode, align); },
          [=](Theirs in) {
            const at::IntArrayRef size = g.other_size;
            const at::Tensor x = in[0].contiguous();
            if (mode == Interpolation::kCubic) return at::upsample_bicubic2d(x, size, align);
            if (mode == Interpolation::kNearest)
              return axes == 1   ? at::upsample_nearest1d(x, size)
                     : axes == 2 ? at::upsample_nearest2d(x, size)
                                 : at::upsample_nearest3d(x, size);
            return axes == 1   ? at::upsample_linear1d(x, size, align)
                   : axes == 2 ? at::upsample_bilinear2d(x, size, align)
                               : at::upsample_trilinear3d(x, size, align);
          }};
}

}  // namespace

void add_window_cases(std::vector<Case>& cases) {
  for (const std::int64_t axes : {1, 2, 3}) {
    const auto add = [&](const std::string& name, unsigned traits, auto draw, auto... settings) {
      cases.push_back({name + std::to_string(axes) + "d", kFloats, traits,
                       [=](Draw& from) { return draw(from, axes, settings...); }});
    };
    add("conv", kCoarse, draw_conv, false);
    add("conv_transpose", kCoarse, draw_conv, true);
    add("max_pool", kSpecialValues, draw_max_pool);
    add("avg_pool", 0, draw_avg_pool);
    add("adaptive_max_pool", kSpecialValues, draw_adaptive, true);
    add("adaptive_avg_pool", 0, draw_adaptive, false);
    add("interpolate_nearest", 0, draw_interpolate, Interpolation::kNearest);
    add("interpolate_linear", 0, draw_interpolate, Interpolation::kLinear);
    if (axes == 2) add("interpolate_cubic", 0, draw_interpolate, Interpolation::kCubic);
  }
}

}  // namespace teletensor::testing
