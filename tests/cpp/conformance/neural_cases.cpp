#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {
namespace {

Shape with(Shape shape, const Shape& last) {
  shape.insert(shape.end(), last.begin(), last.end());
  return shape;
}

Sample draw_matmul(Draw& draw, std::int64_t rows, std::int64_t depth, std::int64_t columns) {
  const Shape batch = draw.flavour == Flavour::kLarge
                          ? Shape{draw.between(1, 2)}
                          : Shape{draw.between(1, 3), draw.between(1, 3)};
  if (draw.flavour == Flavour::kEmpty) (draw.flag() ? depth : draw.flag() ? rows : columns) = 0;
  const auto side = [&](const Shape& matrix) {
    return draw.values(draw.between(0, 5) == 0 ? Shape{depth} : with(draw.narrower(batch), matrix),
                       -1, 1);
  };
  return {{side({rows, depth}), side({depth, columns})},
          [](Ours in) { return matmul(in[0], in[1]); },
          [](Theirs in) { return at::matmul(in[0], in[1]); }};
}

Sample draw_norm(Draw& draw, bool centre) {
  const std::int64_t width = 2 + (draw.size() * (draw.flavour == Flavour::kLarge ? 9 : 1));
  Draw plain(draw.dtype, draw.flavour == Flavour::kExpanded ? Flavour::kStrided : draw.flavour,
             draw.between(0, 1 << 30));
  // Not expanded: with no variance, the result is all rounding.
  std::vector<Drawn> inputs = {plain.values({draw.batch(), draw.size(), width}),
                               draw.values({width}), draw.values({width})};
  inputs.resize(draw.between(1, centre ? 3 : 2));
  return {inputs,
          [=](Ours in) {
            const auto optional = [&](std::size_t i) { return i < in.size() ? in[i] : Tensor(); };
            return centre ? layer_norm(in[0], optional(1), optional(2), 0.01)
                          : rms_norm(in[0], optional(1), 0.01);
          },
          [=](Theirs in) {
            const auto optional = [&](std::size_t i) {
              return i < in.size() ? std::optional(in[i]) : std::nullopt;
            };
            return centre ? at::layer_norm(in[0], {width}, optional(1), optional(2), 0.01)
                          : at::rms_norm(in[0], {width}, optional(1), 0.01);
          }};
}

enum class Mask : std::uint8_t { kNone, kBool, kFloat };

Sample draw_attention(Draw& draw, Mask mask) {
  const std::int64_t stretch = draw.flavour == Flavour::kLarge ? 2 : 1;
  const std::int64_t queries = draw.flag() ? 1 : stretch * draw.size();
  const std::int64_t keys = stretch * draw.size();
  const std::int64_t depth = draw.size();
  const Shape batch = {draw.batch(), draw.between(1, 2)};
  // Keys and values may be shared between heads.
  const Shape shared = {batch[0], draw.flag() ? 1 : batch[1]};
  const bool causal = draw.flag();
  const std::optional<double> scale = draw.flag() ? std::optional(0.2) : std::nullopt;
  std::vector<Drawn> inputs = {draw.values(with(batch, {queries, depth})),
                               draw.values(with(shared, {keys, depth})),
                               draw.values(with(shared, {keys, stretch * draw.size()}))};
  const Shape masked = with(draw.narrower(batch), {draw.flag() ? 1 : queries, keys});
  if (mask != Mask::kNone)
    inputs.push_back(mask == Mask::kBool ? draw.mask(masked) : draw.values(masked));
  return {
      inputs,
      [=](Ours in) {
        return attention(in[0], in[1], in[2], {in.size() > 3 ? in[3] : Tensor(), causal, scale});
      },
      [=](Theirs in) {
        const auto spread = [&](const at::Tensor& x) { return x.expand(with(batch, {-1, -1})); };
        if (in.size() == 3)
          return at::scaled_dot_product_attention(in[0], spread(in[1]), spread(in[2]), {}, 0,
                                                  causal, scale);
        // ATen takes a mask or the causal form, not both.
        at::Tensor bias =
            mask == Mask::kBool ? at::where(in[3], 0.0, -INFINITY).to(at::kDouble) : in[3];
        bias = bias +
               (causal ? at::full({queries, keys}, -INFINITY).triu(1) : at::zeros({queries, keys}));
        return at::scaled_dot_product_attention(in[0], spread(in[1]), spread(in[2]), spread(bias),
                                                0, false, scale);
      }};
}

Sample draw_fft(Draw& draw, bool inverse) {
  Shape shape = {draw.between(1, 3), draw.between(1, 3)};
  const std::int64_t axis = draw.between(0, 1);
  shape[axis] = 1 + (draw.size() * draw.between(1, 6));
  const auto n = draw.flag() ? std::optional(draw.between(1, 2 * shape[axis])) : std::nullopt;
  if (inverse) {
    return {{draw.values(shape), draw.values(shape)},
            [=](Ours in) { return irfft({in[0], in[1]}, axis, n); },
            [=](Theirs in) { return at::fft_irfft(at::complex(in[0], in[1]), n, axis); }};
  }
  return {{draw.values(shape)},
          [=](Ours in) {
            const Spectrum spectrum = rfft(in[0], axis, n);
            return std::vector{spectrum.real, spectrum.imaginary};
          },
          [=](Theirs in) { return at::view_as_real(at::fft_rfft(in[0], n, axis)).unbind(-1); }};
}

}  // namespace

void add_neural_cases(std::vector<Case>& cases) {
  cases.push_back({"matmul", kNumbers, kCoarse, [](Draw& draw) {
                     return draw_matmul(draw, draw.size(), draw.size(), draw.size());
                   }});
  // The shape of decoding, which has kernels of its own.
  cases.push_back({"matmul_of_few_rows", kFloats, kCoarse, [](Draw& draw) {
                     const std::int64_t stretch = draw.flavour == Flavour::kLarge ? 400 : 40;
                     return draw_matmul(draw, draw.between(1, 4), draw.between(1, stretch),
                                        draw.between(1, stretch));
                   }});
  cases.push_back({"linear", kFloats, kCoarse, [](Draw& draw) {
                     const Shape weight = {draw.size(), 3 * draw.size()};
                     return Sample{{draw.values({draw.batch(), draw.between(1, 3), weight[1]}),
                                    draw.values(weight), draw.values({weight[0]})},
                                   [](Ours in) { return linear(in[0], in[1], in[2]); },
                                   [](Theirs in) { return at::linear(in[0], in[1], in[2]); }};
                   }});
  cases.push_back(
      {"layer_norm", kFloats, kCoarse, [](Draw& draw) { return draw_norm(draw, true); }});
  cases.push_back(
      {"rms_norm", kFloats, kCoarse, [](Draw& draw) { return draw_norm(draw, false); }});
  cases.push_back({"attention", kFloats, kCoarse,
                   [](Draw& draw) { return draw_attention(draw, Mask::kNone); }});
  cases.push_back({"attention_with_bool_mask", kFloats, kCoarse,
                   [](Draw& draw) { return draw_attention(draw, Mask::kBool); }});
  cases.push_back({"attention_with_float_mask", kFloats, kCoarse,
                   [](Draw& draw) { return draw_attention(draw, Mask::kFloat); }});
  cases.push_back({"rfft", kFloats, kCoarse, [](Draw& draw) { return draw_fft(draw, false); }});
  cases.push_back({"irfft", kFloats, kCoarse, [](Draw& draw) { return draw_fft(draw, true); }});
  cases.push_back({"cross_entropy", kFloats, 0, [](Draw& draw) {
                     const Shape shape = {1 + draw.size(), 1 + draw.size()};
                     const double smoothing = draw.flag() ? 0.1 : 0;
                     const Drawn targets = draw.indices({shape[0]}, shape[1]);
                     const std::int64_t ignored =
                         (targets.view(targets.base)[0].item<std::int64_t>() + 1) % shape[1];
                     return Sample{{draw.values(shape), targets},
                                   [=](Ours in) {
                                     return nn::cross_entropy(in[0], in[1], {ignored, smoothing});
                                   },
                                   [=](Theirs in) {
                                     return at::cross_entropy_loss(
                                         in[0], in[1], {}, at::Reduction::Mean, ignored, smoothing);
                                   }};
                   }});
}

}  // namespace teletensor::testing
