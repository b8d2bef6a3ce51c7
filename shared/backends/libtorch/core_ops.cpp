#include "shared/backends/libtorch/core_ops.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "shared/backends/libtorch/packed.h"

namespace teletensor::libtorch {
namespace {

using Results = std::vector<at::Tensor>;
using In = const CoreCall&;

// ATen takes no axes to mean all of them.
template <class Fold>
Results over_axes(In in, const Fold& fold) {
  return {in.integers(1).empty() ? in[0] : fold(in[0], at::IntArrayRef(in.integers(1)))};
}

// On a GPU, ATen's own check is an assert that ruins the context.
const at::Tensor& checked_indices(In in, std::string_view op) {
  const std::int64_t size = in[0].size(in.integer(1));
  const auto [lowest, highest] = at::aminmax(in[2]);
  for (const auto index : {lowest.item<std::int64_t>(), highest.item<std::int64_t>()}) {
    if (index < 0 || index >= size)
      throw Error(ErrorKind::kIndex, op, ": ", describe_bad_index(size), " ", index);
  }
  return in[2];
}

Results attention(In in) {
  std::optional<at::Tensor> mask = in.optional(3);
  if (mask && in.flag(4)) {
    const at::Tensor later =
        at::ones({mask->size(-2), mask->size(-1)}, in.options.dtype(at::kBool)).triu(1);
    mask = mask->masked_fill(later,
                             mask->is_floating_point() ? at::Scalar(-INFINITY) : at::Scalar(false));
  }
  return {at::scaled_dot_product_attention(in[0], in[1], in[2], mask, 0, in.flag(4) && !mask,
                                           in.numbers[5].toDouble())};
}

Results fft(In in) {
  const at::Tensor signal = at::complex(in[0].select(-1, 0), in[0].select(-1, 1));
  const at::Tensor spectrum =
      in.flag(1) ? at::fft_ifft(signal, {}, -1, "forward") : at::fft_fft(signal);
  return {at::view_as_real(spectrum.resolve_conj())};
}

// Of x or of w, whichever is undefined.
at::Tensor convolution_gradient(In in, const ops::Convolution& geometry, const at::Tensor& x,
                                const at::Tensor& w, const at::Tensor& y) {
  const auto gradients = at::convolution_backward(
      y, x.defined() ? x : at::empty(geometry.x, in.options),
      w.defined() ? w : at::empty(geometry.w, in.options), std::nullopt, in.integers(3),
      in.integers(4), in.integers(5), false, Shape(in.integers(3).size()), in.integer(6),
      {!x.defined(), !w.defined(), false});
  return x.defined() ? std::get<1>(gradients) : std::get<0>(gradients);
}

// ATen has an op for each number of spatial axes. This gives every image three, in at least
// float32.
struct Volume {
  explicit Volume(const at::Tensor& image) : tensor(image), added(5 - image.dim()) {
    while (tensor.dim() < 5) tensor = tensor.unsqueeze(2);
    if (tensor.element_size() == 2) tensor = tensor.to(at::kFloat);
    tensor = tensor.contiguous();
  }

  Shape list(Shape values, std::int64_t filler = 1) const {
    values.insert(values.begin(), added, filler);
    return values;
  }
  Shape shape(Shape image) const {
    image.insert(image.begin() + 2, added, 1);
    return image;
  }
  at::Tensor image(const at::Tensor& volume) const { return volume.flatten(2, 2 + added); }
  Results images(const std::tuple<at::Tensor, at::Tensor>& pair) const {
    return {image(std::get<0>(pair)), image(std::get<1>(pair))};
  }

  at::Tensor tensor;
  std::int64_t added;
};

Results interpolate(In in) {
  const Volume x(in[0]);
  const Shape size = x.list(in.integers(1));
  switch (ops::Sampling(in.integer(2))) {
    case ops::Sampling::kNearest:
      return {x.image(at::upsample_nearest3d(x.tensor, size))};
    case ops::Sampling::kLinear:
      return {x.image(at::upsample_trilinear3d(x.tensor, size, in.flag(3)))};
    default:
      return {at::upsample_bicubic2d(x.image(x.tensor), in.integers(1), in.flag(3))};
  }
}

Results interpolate_gradient(In in) {
  const Volume y(in[0]);
  const Shape size = y.list(in.integers(1));
  switch (ops::Sampling(in.integer(2))) {
    case ops::Sampling::kNearest:
      return {y.image(at::upsample_nearest3d_backward(y.tensor, size, y.shape(in.integers(4))))};
    case ops::Sampling::kLinear:
      return {y.image(
          at::upsample_trilinear3d_backward(y.tensor, size, y.shape(in.integers(4)), in.flag(3)))};
    default:
      return {at::upsample_bicubic2d_backward(in[0], in.integers(1), in.integers(4), in.flag(3))};
  }
}

const std::map<std::string_view, Results (*)(In)>& written_out() {
  static const auto& ops = *new std::map<std::string_view, Results (*)(In)>{
      {"full", [](In in) -> Results { return {in[2].expand(in.integers(0))}; }},
      {"arange",
       [](In in) -> Results {
         const auto wide = in.options.dtype(in[2].is_floating_point() ? at::kDouble : at::kLong);
         return {
             ((at::arange(count_elements(in.integers(0)), wide) * in.numbers[3]) + in.numbers[2])
                 .view(in.integers(0))};
       }},
      {"cast", [](In in) -> Results { return {in[0]}; }},
      {"assign", [](In in) -> Results { return {in[0].copy_(in[1])}; }},
      {"gelu_tanh", [](In in) -> Results { return {at::gelu(in[0], "tanh")}; }},
      {"where", [](In in) -> Results { return {at::where(in[0], in[1], in[2])}; }},
      {"sum",
       [](In in) {
         return over_axes(in,
                          [](const at::Tensor& x, at::IntArrayRef axes) { return x.sum(axes); });
       }},
      {"mean",
       [](In in) {
         return over_axes(in,
                          [](const at::Tensor& x, at::IntArrayRef axes) { return x.mean(axes); });
       }},
      {"max",
       [](In in) {
         return over_axes(in,
                          [](const at::Tensor& x, at::IntArrayRef axes) { return x.amax(axes); });
       }},
      {"min",
       [](In in) {
         return over_axes(in,
                          [](const at::Tensor& x, at::IntArrayRef axes) { return x.amin(axes); });
       }},
      {"prod",
       [](In in) -> Results {
         at::Tensor product =
             in[0].element_size() == 2 && in[0].is_floating_point() ? in[0].to(at::kFloat) : in[0];
         for (const std::int64_t axis : in.integers(1)) product = product.prod(axis, true);
         return {product.squeeze(in.integers(1))};
       }},
      {"cumsum", [](In in) -> Results { return {in[0].cumsum(in.integer(1))}; }},
      {"cumprod", [](In in) -> Results { return {in[0].cumprod(in.integer(1))}; }},
      {"argmax", [](In in) -> Results { return {std::get<1>(in[0].max(in.integer(1)))}; }},
      {"argmin", [](In in) -> Results { return {std::get<1>(in[0].min(in.integer(1)))}; }},
      {"cum_argmax", [](In in) -> Results { return {std::get<1>(in[0].cummax(in.integer(1)))}; }},
      {"cum_argmin", [](In in) -> Results { return {std::get<1>(in[0].cummin(in.integer(1)))}; }},
      {"argsort",
       [](In in) -> Results {
         return {at::argsort(in[0].contiguous(), true, in.integer(1), in.flag(3))
                     .narrow(in.integer(1), 0, in.integer(2))};
       }},
      {"flip", [](In in) -> Results { return {in[0].flip(in.integers(1))}; }},
      {"concatenate",
       [](In in) -> Results {
         return {at::cat(at::TensorList(in.tensors).slice(0, in.list(0).size()), in.integer(1))};
       }},
      {"gather",
       [](In in) -> Results {
         return {in[0].gather(in.integer(1), checked_indices(in, "gather"))};
       }},
      {"scatter",
       [](In in) -> Results {
         const at::Tensor& indices = checked_indices(in, "scatter");
         return {in.flag(4) ? in[0].scatter_add(in.integer(1), indices, in[3])
                            : in[0].scatter(in.integer(1), indices, in[3])};
       }},
      {"matmul", [](In in) -> Results { return {at::matmul(in[0], in[1])}; }},
      {"softmax", [](In in) -> Results { return {in[0].softmax(in.integer(1))}; }},
      {"log_softmax", [](In in) -> Results { return {in[0].log_softmax(in.integer(1))}; }},
      {"layer_norm",
       [](In in) -> Results {
         return {at::layer_norm(in[0], in[0].size(-1), in.optional(2), in.optional(3),
                                in.numbers[1].toDouble())};
       }},
      {"rms_norm",
       [](In in) -> Results {
         return {at::rms_norm(in[0], in[0].size(-1), in.optional(2), in.numbers[1].toDouble())};
       }},
      {"attention", attention},
      {"fft", fft},
      {"conv",
       [](In in) -> Results {
         return {at::convolution(in[0], in[1], in.optional(2), in.integers(3), in.integers(4),
                                 in.integers(5), false, Shape(in.integers(3).size()),
                                 in.integer(6))};
       }},
      {"conv_transpose",
       [](In in) -> Results {
         return {convolution_gradient(in, ops::ConvTranspose::geometry(in), {}, in[1], in[0])};
       }},
      {"conv_weight_gradient",
       [](In in) -> Results {
         return {convolution_gradient(in, ops::ConvWeightGradient::geometry(in), in[0], {}, in[1])};
       }},
      {"max_pool",
       [](In in) {
         const Volume x(in[0]);
         return x.images(at::max_pool3d_with_indices(
             x.tensor, x.list(in.integers(1)), x.list(in.integers(2)), x.list(in.integers(3), 0),
             x.list(in.integers(5)), in.flag(4)));
       }},
      {"adaptive_max_pool",
       [](In in) {
         const Volume x(in[0]);
         return x.images(at::adaptive_max_pool3d(x.tensor, x.list(in.integers(1))));
       }},
      {"avg_pool",
       [](In in) -> Results {
         const Volume x(in[0]);
         return {x.image(at::avg_pool3d(x.tensor, x.list(in.integers(1)), x.list(in.integers(2)),
                                        x.list(in.integers(3), 0), in.flag(4), in.flag(5)))};
       }},
      {"avg_pool_gradient",
       [](In in) -> Results {
         const Volume y(in[0]);
         return {y.image(at::avg_pool3d_backward(
             y.tensor, at::empty(y.shape(in.integers(6)), in.options), y.list(in.integers(1)),
             y.list(in.integers(2)), y.list(in.integers(3), 0), in.flag(4), in.flag(5),
             std::nullopt))};
       }},
      {"adaptive_avg_pool",
       [](In in) -> Results {
         const Volume x(in[0]);
         return {x.image(at::_adaptive_avg_pool3d(x.tensor, x.list(in.integers(1))))};
       }},
      {"adaptive_avg_pool_gradient",
       [](In in) -> Results {
         const Volume y(in[0]);
         return {y.image(at::_adaptive_avg_pool3d_backward(
             y.tensor, at::empty(y.shape(in.integers(2)), in.options)))};
       }},
      {"nf4_unpack", nf4_unpack},
      {"nf4_linear", nf4_linear},
      {"awq_unpack", awq_unpack},
      {"awq_linear", awq_linear},
      {"interpolate", interpolate},
      {"interpolate_gradient", interpolate_gradient},
  };
  return ops;
}

// An op that takes the same tensors, and the defaults for the rest. Empty if ATen has none.
CoreOp by_name(std::string_view aten) {
  const std::string full_name = "aten::" + std::string(aten);
  const std::size_t dot = std::min(full_name.find('.'), full_name.size());
  const auto found = c10::Dispatcher::singleton().findSchema(
      {full_name.substr(0, dot), full_name.substr(std::min(dot + 1, full_name.size()))});
  if (!found) return {};
  return [op = *found](In in) {
    torch::jit::Stack stack(in.tensors.begin(), in.tensors.end());
    const auto& parameters = op.schema().arguments();
    while (stack.size() < parameters.size())
      stack.push_back(parameters[stack.size()].default_value().value_or(c10::IValue()));
    op.callBoxed(stack);
    return Results{stack.front().toTensor()};
  };
}

bool is_beyond_aten(const ops::CheckedCall& call, const Signature& signature) {
  const std::string_view op = call.info().name;
  if (op == "cast" || op == "assign") return false;
  // It has little but copies for these.
  if (kUnsigned.contains(call.dtype) && call.dtype != DType::kU8) return true;
  // On a GPU it lacks the one, and doesn't notice the others' division by zero.
  if (kIntegers.contains(call.dtype) &&
      (op == "matmul" || op == "floor_divide" || op == "remainder"))
    return true;
  if (op.starts_with("avg_pool")) {
    // It refuses an image that is smaller than the kernel before padding.
    const ops::Arguments in(signature.arguments);
    const ops::Windows windows =
        ops::AvgPool::geometry(in, op == "avg_pool" ? in.sizes(0) : in.integers(6));
    if (std::ranges::any_of(windows.axes, [](const ops::Window& w) { return w.input < w.kernel; }))
      return true;
  }
  // Many of its ops refuse empty tensors, and there is next to nothing to compute.
  return std::ranges::any_of(signature.arguments, [](const Argument& a) {
    return a.tensor && a.tensor->extent_bytes() == 0;
  });
}

}  // namespace

CoreOp find_core_op(const ops::CheckedCall& call, const Signature& signature) {
  if (is_beyond_aten(call, signature)) return {};
  if (const auto found = written_out().find(call.info().name); found != written_out().end())
    return found->second;
  return by_name(call.info().aten);
}

}  // namespace teletensor::libtorch
