// Convolution, pooling and interpolation.

#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

Shape spatial(const Shape& image) { return {image.begin() + 2, image.end()}; }

// One value stands for every spatial axis.
Shape per_axis(std::string_view op, const Tensor& x, const Shape& values) {
  require(x.rank() >= 3 && x.rank() <= 5, op, Described{x},
          " is not [batch, channels] and one to three spatial axes");
  require(values.size() == 1 || std::ssize(values) == x.rank() - 2, op, Listed{values},
          " needs one value, or one for each spatial axis of ", Described{x});
  return values.size() == 1 ? Shape(x.rank() - 2, values[0]) : values;
}

// The three ops of one convolution.
struct Convolver {
  Convolver(std::string_view op, const Tensor& x, const ConvOptions& options)
      : stride(per_axis(op, x, options.stride)),
        padding(per_axis(op, x, options.padding)),
        dilation(per_axis(op, x, options.dilation)),
        groups(options.groups) {}

  Tensor output(const Tensor& x, const Tensor& w, const Tensor& bias = {}) const {
    return run("conv", {x, w, bias, stride, padding, dilation, groups});
  }
  Tensor input(const Tensor& y, const Tensor& w, const Shape& size) const {
    return run("conv_transpose", {y, w, size, stride, padding, dilation, groups});
  }
  Tensor weight(const Tensor& x, const Tensor& y, const Shape& kernel) const {
    return run("conv_weight_gradient", {x, y, kernel, stride, padding, dilation, groups});
  }

  Shape stride, padding, dilation;
  std::int64_t groups;
};

Shape transposed_size(const Tensor& x, const Tensor& weight, const Convolver& convolver,
                      const Shape& extra) {
  require(weight.rank() == x.rank(), "conv_transpose", "the weight ", Described{weight},
          " needs as many axes as ", Described{x});
  Shape size;
  for (std::size_t i = 0; i < extra.size(); ++i) {
    require(extra[i] >= 0 && extra[i] < convolver.stride[i], "conv_transpose",
            "the output padding ", Listed{extra}, " must be less than the stride ",
            Listed{convolver.stride});
    size.push_back(naming("conv_transpose", [&] {
      const std::int64_t reach =
          checked_add(checked_multiply(x.shape()[i + 2] - 1, convolver.stride[i]),
                      checked_multiply(weight.shape()[i + 2] - 1, convolver.dilation[i]));
      return checked_add(checked_add(reach, extra[i] + 1),
                         checked_multiply(convolver.padding[i], -2));
    }));
  }
  return size;
}

// For the ops that return values and where they found them.
ValuesAndIndices chosen(std::string_view op, const Tensor& x,
                        std::initializer_list<Input> arguments) {
  const auto [values, indices] = run_all(op, arguments);
  const auto flat = [](const Tensor& image) { return image.flatten(2); };
  // The first run has the values already. To recompute them, it is enough to gather.
  const auto first = std::make_shared<Tensor>(values);
  return {record(
              op, Cost::kCostly, ops::kSecond, {x, indices},
              [first, flat](const Tensors& in) {
                return first->defined()
                           ? std::exchange(*first, {})
                           : gather(flat(in[0]), 2, flat(in[1])).reshape(in[1].shape());
              },
              [flat](const Saved& s) {
                const Tensor wide = flat(widened(s.grad));
                const Tensor none = flat(zeros({}, wide.device(), wide.dtype()).expand(s.shape()));
                return Tensors{scatter(none, 2, flat(s.b()), wide, Combine::kAdd)
                                   .reshape(s.shape())
                                   .astype(s.grad.dtype())};
              }),
          indices};
}

// For the ops that are linear in x. `settings` are their other arguments.
template <class... Settings>
Tensor resample(std::string_view op, std::string_view gradient_op, const Tensor& x,
                const Settings&... settings) {
  return record(
      op, Cost::kCostly, ops::kNothing, {x},
      [=](const Tensors& in) { return run(op, {in[0], settings...}); },
      [=](const Saved& s) {
        return Tensors{
            run(gradient_op, {widened(s.grad), settings..., s.shape()}).astype(s.grad.dtype())};
      });
}

}  // namespace

Tensor conv(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  const Convolver convolver("conv", x, options);
  return record(
      "conv", Cost::kCostly, ops::kOther, {x, weight, bias},
      [convolver](const Tensors& in) { return convolver.output(in[0], in[1], in[2]); },
      [convolver](const Saved& s) {
        return Tensors{
            s.wants(0) ? convolver.input(s.grad, s.b(), spatial(s.shape(0))) : Tensor(),
            s.wants(1) ? convolver.weight(s.a(), s.grad, spatial(s.shape(1))) : Tensor(),
            s.wants(2) ? sum(s.grad, without_axis(axes_of("conv", s.grad, {}), 1)) : Tensor()};
      });
}

Tensor conv_transpose(const Tensor& x, const Tensor& weight, const Tensor& bias,
                      const ConvOptions& options) {
  const Convolver convolver("conv_transpose", x, options);
  const Shape size =
      transposed_size(x, weight, convolver, per_axis("conv_transpose", x, options.output_padding));
  Tensor result = record(
      "conv_transpose", Cost::kCostly, ops::kOther, {x, weight},
      [convolver, size](const Tensors& in) { return convolver.input(in[0], in[1], size); },
      [convolver](const Saved& s) {
        return Tensors{
            s.wants(0) ? convolver.output(s.grad, s.b()) : Tensor(),
            s.wants(1) ? convolver.weight(s.grad, s.a(), spatial(s.shape(1))) : Tensor()};
      });
  if (!bias.defined()) return result;
  require(bias.shape() == Shape{result.size(1)} && bias.dtype() == result.dtype(), "conv_transpose",
          "the bias ", Described{bias}, " doesn't fit the channels of the result ",
          Described{result});
  return result + bias.reshape(with_axis(Shape(x.rank(), 1), 1, bias.numel()));
}

ValuesAndIndices max_pool_with_indices(const Tensor& x, const Shape& kernel,
                                       const PoolOptions& options) {
  const auto each = [&](const Shape& values) { return per_axis("max_pool", x, values); };
  return chosen("max_pool", x,
                {x, each(kernel), each(options.stride.empty() ? kernel : options.stride),
                 each(options.padding), options.ceil_mode, each(options.dilation)});
}

Tensor adaptive_max_pool(const Tensor& x, const Shape& size) {
  return chosen("adaptive_max_pool", x, {x, per_axis("adaptive_max_pool", x, size)}).values;
}

Tensor avg_pool(const Tensor& x, const Shape& kernel, const PoolOptions& options) {
  const auto each = [&](const Shape& values) { return per_axis("avg_pool", x, values); };
  require(each(options.dilation) == each({1}), "avg_pool", "it has no dilation");
  return resample("avg_pool", "avg_pool_gradient", x, each(kernel),
                  each(options.stride.empty() ? kernel : options.stride), each(options.padding),
                  options.ceil_mode, options.count_padding);
}

Tensor adaptive_avg_pool(const Tensor& x, const Shape& size) {
  return resample("adaptive_avg_pool", "adaptive_avg_pool_gradient", x,
                  per_axis("adaptive_avg_pool", x, size));
}

Tensor interpolate(const Tensor& x, const Shape& size, Interpolation mode, bool align_corners) {
  return resample("interpolate", "interpolate_gradient", x, per_axis("interpolate", x, size),
                  int(mode), align_corners);
}

}  // namespace teletensor
