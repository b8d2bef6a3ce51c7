// A case here takes a tensor only to learn the device and the dtype.

#include <ATen/core/PhiloxRNGEngine.h>

#include <numbers>

#include "shared/base/text.h"
#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {
namespace {

// The 64 bits that each element is made from, by ATen's own Philox.
std::vector<std::uint64_t> random_bits(std::uint64_t generator_seed, std::int64_t count) {
  at::philox_engine philox(Generator(generator_seed).next());
  std::vector<std::uint64_t> bits(count + (count % 2));
  for (std::uint64_t& word : bits) {
    word = philox();
    word |= std::uint64_t{philox()} << 32;
  }
  return bits;
}

template <class Make, class Element>
Case random(const char* name, DTypes dtypes, Make ours, Element element) {
  return {name, dtypes, 0, [=](Draw& draw) {
            const std::uint64_t seed = draw.between(0, INT64_MAX);
            return Sample{{draw.values(draw.shape())},
                          [=](Ours in) {
                            Generator generator(seed);
                            return ours(in[0], generator);
                          },
                          [=](Theirs in) {
                            const std::vector<std::uint64_t> bits =
                                random_bits(seed, in[0].numel());
                            const at::Tensor values = at::empty(in[0].sizes(), at::kDouble);
                            for (std::int64_t i = 0; i < values.numel(); ++i)
                              values.data_ptr<double>()[i] = element(bits, i);
                            return values.to(in[0].scalar_type());
                          }};
          }};
}

double fraction(std::uint64_t bits) { return std::ldexp(double(bits >> 11), -53); }

// The nearest number that the format has.
at::Tensor nearest_code(const at::Tensor& scaled, QuantFormat format) {
  if (format == QuantFormat::kE4M3)
    return scaled.clamp(-448, 448).to(at::kFloat8_e4m3fn).to(at::kFloat);
  if (format == QuantFormat::kE5M2)
    return scaled.clamp(-57344, 57344).to(at::kFloat8_e5m2).to(at::kFloat);
  if (format == QuantFormat::kE2M1) {
    // Its steps are 0.5 up to 2, then 1 up to 4, then 2.
    const at::Tensor step = at::where(scaled.abs() < 2, 0.5, at::where(scaled.abs() < 4, 1.0, 2.0));
    return ((scaled / step).round() * step).clamp(-6, 6);
  }
  constexpr std::array<std::pair<int, int>, 6> kRanges = {
      {{-128, 127}, {-127, 127}, {-8, 7}, {-7, 7}, {-2, 1}, {-1, 1}}};
  return scaled.round().clamp(kRanges[int(format)].first, kRanges[int(format)].second);
}

Case quantization(const char* name, QuantFormat format, float reach) {
  return {
      concat("quantize_", name), kFloats, kNoDifferences, [=](Draw& draw) {
        const QuantScheme scheme{format, draw.flag() ? 0 : draw.between(1, 40)};
        return Sample{
            {draw.values(draw.shape())},
            [=](Ours in) { return dequantize(quantize(in[0], scheme)); },
            [=](Theirs in) {
              if (in[0].numel() == 0) return in[0];
              const at::Tensor flat = in[0].detach().flatten().to(at::kFloat);
              std::vector<at::Tensor> blocks =
                  flat.split(scheme.block_size == 0 ? flat.numel() : scheme.block_size);
              for (at::Tensor& block : blocks) {
                const at::Tensor scale = block.abs().max() / reach;
                block = nearest_code(at::nan_to_num(block / scale.expand_as(block).contiguous()),
                                     format) *
                        scale;
              }
              // The gradient passes straight through.
              return at::cat(blocks).view(in[0].sizes()).to(at::kDouble) + (in[0] - in[0].detach());
            }};
      }};
}

}  // namespace

void add_creation_cases(std::vector<Case>& cases) {
  using Bits = const std::vector<std::uint64_t>&;
  cases.push_back({"full", kCoreDTypes, 0, [](Draw& draw) {
                     return Sample{{draw.values(draw.shape())},
                                   [](Ours in) {
                                     return std::vector{full_like(in[0], 7.75), zeros_like(in[0]),
                                                        ones_like(in[0])};
                                   },
                                   [](Theirs in) {
                                     return std::vector{at::full_like(in[0], 7.75),
                                                        at::zeros_like(in[0]),
                                                        at::ones_like(in[0])};
                                   }};
                   }});
  cases.push_back(
      {"arange", kNumbers, 0, [](Draw& draw) {
         const std::int64_t start = draw.between(0, 60);
         const std::int64_t stop = draw.between(0, 60);
         const std::int64_t step = draw.between(1, 7) * (stop < start ? -1 : 1);
         return Sample{
             {draw.values({})},
             [=](Ours in) { return arange(start, stop, step, in[0].device(), in[0].dtype()); },
             [=](Theirs in) {
               return at::arange(start, stop, step, at::kLong).to(in[0].scalar_type());
             }};
       }});
  cases.push_back(
      {"arange_of_floats", kFloats, 0, [](Draw& draw) {
         const double step = 0.1 * double(draw.between(1, 9));
         return Sample{
             {draw.values({})},
             [=](Ours in) { return arange(-1.5, 2.05, step, in[0].device(), in[0].dtype()); },
             [=](Theirs in) { return at::arange(-1.5, 2.05, step, in[0].scalar_type()); }};
       }});
  cases.push_back(
      {"linspace", kFloats, 0, [](Draw& draw) {
         const std::int64_t count = draw.batch() * draw.size();
         return Sample{
             {draw.values({})},
             [=](Ours in) { return linspace(3, -1.5, count, in[0].device(), in[0].dtype()); },
             [=](Theirs in) { return at::linspace(3, -1.5, count, in[0].scalar_type()); }};
       }});
  cases.push_back({"eye", kCoreDTypes, 0, [](Draw& draw) {
                     const std::int64_t size = draw.batch() * draw.size();
                     return Sample{
                         {draw.values({})},
                         [=](Ours in) { return eye(size, in[0].device(), in[0].dtype()); },
                         [=](Theirs in) { return at::eye(size, in[0].scalar_type()); }};
                   }});
  cases.push_back(random(
      "rand", kFloats,
      [](const Tensor& x, Generator& from) { return rand(x.shape(), x.device(), x.dtype(), from); },
      [](Bits bits, std::int64_t i) { return fraction(bits[i]); }));
  cases.push_back(random(
      "randn", kFloats,
      [](const Tensor& x, Generator& from) {
        return randn(x.shape(), x.device(), x.dtype(), from);
      },
      [](Bits bits, std::int64_t i) {
        const auto point = std::polar(std::sqrt(-2 * std::log(1 - fraction(bits[i & ~1]))),
                                      2 * std::numbers::pi * fraction(bits[i | 1]));
        return i % 2 == 0 ? point.real() : point.imag();
      }));
  cases.push_back(random(
      "randint", kIntegers,
      [](const Tensor& x, Generator& from) {
        return randint(5, 102, x.shape(), x.device(), x.dtype(), from);
      },
      [](Bits bits, std::int64_t i) { return double(5 + (bits[i] % 97)); }));
  using enum QuantFormat;
  cases.insert(
      cases.end(),
      {quantization("int8", kInt8, 127.5), quantization("int8_restricted", kInt8Restricted, 127),
       quantization("int4", kInt4, 7.5), quantization("int4_restricted", kInt4Restricted, 7),
       quantization("int2", kInt2, 1.5), quantization("int2_restricted", kInt2Restricted, 1),
       quantization("e4m3", kE4M3, 448), quantization("e5m2", kE5M2, 57344),
       quantization("e2m1", kE2M1, 6)});
}

}  // namespace teletensor::testing
