#include "shared/ops/core/windows.h"

namespace teletensor::ops {
namespace {

constexpr std::size_t kChannelAxes = 2;

Sizes spatial(const Shape& image) {
  require(image.size() > kChannelAxes && image.size() <= kChannelAxes + 3, "the shape ",
          Listed{image}, " is not [batch, channels] and one to three spatial axes");
  return Sizes(image).subspan(kChannelAxes);
}

// Fills in windows one setting at a time.
class WindowsBuilder {
 public:
  explicit WindowsBuilder(Sizes input) : used_(std::span(windows_.axes).last(input.size())) {
    set(&Window::input, input, "spatial size");
  }
  WindowsBuilder(const WindowsBuilder&) = delete;
  WindowsBuilder& operator=(const WindowsBuilder&) = delete;

  void set(std::int64_t Window::* field, Sizes values, std::string_view name) {
    const std::int64_t least = field == &Window::padding ? 0 : 1;
    require(values.size() == used_.size(), "the ", name, " ", Listed{values},
            " needs a value for each of the ", used_.size(), " spatial axes");
    for (std::size_t axis = 0; axis < values.size(); ++axis) {
      require(values[axis] >= least && values[axis] <= kMaxSpatialSize, "the ", name, " ",
              Listed{values}, " must lie between ", least, " and ", kMaxSpatialSize);
      used_[axis].*field = values[axis];
    }
  }

  // Works out the output sizes. With `ceil_mode` a last window may hang over the end.
  Windows slide(bool ceil_mode) {
    for (Window& w : used_) {
      const std::int64_t reach = (w.dilation * (w.kernel - 1)) + 1;
      const std::int64_t padded = w.input + (2 * w.padding);
      const std::int64_t room = padded - reach + (ceil_mode ? w.stride - 1 : 0);
      require(room >= 0, "a window of ", reach, " is larger than the padded input of ", padded);
      w.output = (room / w.stride) + 1;
      if (ceil_mode && (w.output - 1) * w.stride >= w.input + w.padding) --w.output;
    }
    return windows_;
  }

  Windows resize(Sizes output, Sampling sampling, bool align_corners) {
    set(&Window::output, output, "size");
    for (Window& window : used_) {
      window.sampling = sampling;
      window.align_corners = align_corners;
    }
    return windows_;
  }

 private:
  Windows windows_;
  std::span<Window> used_;
};

Convolution convolve(const Arguments& call, Shape x, Shape w) {
  const std::int64_t groups = call.integer(6);
  WindowsBuilder builder(spatial(x));
  builder.set(&Window::kernel, spatial(w), "kernel");
  builder.set(&Window::stride, call.integers(3), "stride");
  builder.set(&Window::padding, call.integers(4), "padding");
  builder.set(&Window::dilation, call.integers(5), "dilation");
  require(groups > 0 && w[0] > 0 && w[1] > 0 && w[0] % groups == 0, "the weights ", Listed{w},
          " don't split into ", groups, " groups");
  require(x[1] == checked_multiply(w[1], groups), "the weights ", Listed{w}, " in ", groups,
          " groups take ", w[1] * groups, " channels, but the input is ", Listed{x});
  const Windows windows = builder.slide(false);
  Shape y = with_axis(resized(x, windows, &Window::output), 1, w[0]);
  return {x[0], groups, w[1], w[0] / groups, windows, std::move(x), std::move(w), std::move(y)};
}

Shape image_of(std::int64_t first, std::int64_t second, const Shape& spatial_sizes) {
  Shape sizes = {first, second};
  sizes.insert(sizes.end(), spatial_sizes.begin(), spatial_sizes.end());
  return sizes;
}

Windows pool(const Arguments& call, const Shape& x, const Shape* dilation) {
  WindowsBuilder builder(spatial(x));
  builder.set(&Window::kernel, call.integers(1), "kernel");
  builder.set(&Window::stride, call.integers(2), "stride");
  builder.set(&Window::padding, call.integers(3), "padding");
  if (dilation != nullptr) builder.set(&Window::dilation, *dilation, "dilation");
  const Windows windows = builder.slide(call.flag(4));
  for (const Window& window : windows.axes) {
    require(window.padding <= window.kernel / 2, "the padding ", Listed{call.integers(3)},
            " is more than half of the kernel ", Listed{call.integers(1)});
  }
  return windows;
}

}  // namespace

Shape resized(const Shape& image, const Windows& windows, std::int64_t Window::* side) {
  Shape sizes = {image[0], image[1]};
  for (const Window& window : std::span(windows.axes).last(spatial(image).size())) {
    sizes.push_back(window.*side);
  }
  return sizes;
}

Convolution Conv::geometry(const Arguments& call) {
  Convolution found = convolve(call, call.sizes(0), call.sizes(1));
  if (call.is_tensor(2)) {
    require(call.sizes(2) == Shape{found.w[0]}, "the bias ", call.tensor(2),
            " needs a value for each of the ", found.w[0], " output channels");
  }
  return found;
}

Convolution ConvTranspose::geometry(const Arguments& call) {
  const Shape& y = call.sizes(0);
  const Shape& w = call.sizes(1);
  spatial(y);
  spatial(w);
  require(y[1] == w[0], "the weights ", Listed{w}, " take ", w[0], " channels, but the input is ",
          Listed{y});
  const std::int64_t channels = checked_multiply(w[1], call.integer(6));
  Convolution found = convolve(call, image_of(y[0], channels, call.integers(2)), w);
  require(found.y == y, "a convolution of ", Listed{found.x}, " doesn't give ", Listed{y});
  return found;
}

Convolution ConvWeightGradient::geometry(const Arguments& call) {
  const Shape& x = call.sizes(0);
  const Shape& y = call.sizes(1);
  spatial(x);
  spatial(y);
  require(call.integer(6) > 0, "there can't be ", call.integer(6), " groups");
  Convolution found = convolve(call, x, image_of(y[1], x[1] / call.integer(6), call.integers(2)));
  require(found.y == y, "a convolution of ", Listed{x}, " doesn't give ", Listed{y});
  return found;
}

Windows MaxPool::geometry(const Arguments& call, const Shape& x) {
  return pool(call, x, &call.integers(5));
}

Windows AvgPool::geometry(const Arguments& call, const Shape& x) {
  Windows windows = pool(call, x, nullptr);
  for (Window& window : windows.axes) window.count_padding = call.flag(5);
  return windows;
}

Windows AdaptiveMaxPool::geometry(const Arguments& call, const Shape& x) {
  return WindowsBuilder(spatial(x)).resize(call.integers(1), Sampling::kAdaptive, false);
}

Windows Interpolate::geometry(const Arguments& call, const Shape& x) {
  const std::int64_t mode = call.integer(2);
  require(mode >= 0 && mode <= int(Sampling::kCubic), "there is no mode ", mode);
  require(Sampling(mode) != Sampling::kCubic || spatial(x).size() == 2,
          "cubic interpolation needs two spatial axes, but the input is ", Listed{x});
  require(Sampling(mode) != Sampling::kNearest || !call.flag(3),
          "align_corners is only for linear and cubic interpolation");
  return WindowsBuilder(spatial(x)).resize(call.integers(1), Sampling(mode), call.flag(3));
}

}  // namespace teletensor::ops
