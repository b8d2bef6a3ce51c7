#include "shared/backends/libtorch/types.h"
#include "tests/cpp/conformance/case.h"

namespace teletensor::testing {
namespace {

using Aten = const at::Tensor&;

struct Range {
  double low = -2;
  double high = 2;
};
constexpr Range kPositive{0.2, 3};
constexpr Range kUnit{-0.9, 0.9};

Case unary(const char* name, DTypes dtypes, Tensor (*ours)(const Tensor&),
           at::Tensor (*theirs)(Aten), Range range = {}, unsigned traits = kSpecialValues) {
  return {name, dtypes, traits, [=](Draw& draw) {
            // Special samples also leave the op's domain.
            const Range used = draw.flavour == Flavour::kSpecial ? Range{-9, 9} : range;
            return Sample{{draw.values(draw.shape(), used.low, used.high)},
                          [=](Ours in) { return ours(in[0]); },
                          [=](Theirs in) { return theirs(in[0]); }};
          }};
}

// Two tensors that broadcast, or a number on either side.
Case binary(const char* name, DTypes dtypes, Tensor (*ours)(const Value&, const Value&),
            at::Tensor (*theirs)(Aten, Aten), Range left = {}, Range right = {},
            unsigned traits = kSpecialValues) {
  return {name, dtypes, traits, [=](Draw& draw) -> Sample {
            const Shape shape = draw.shape();
            const bool large = draw.flavour == Flavour::kLarge;
            const Drawn a = draw.values(large ? shape : draw.narrower(shape), left.low, left.high);
            const Drawn b =
                draw.values(large ? shape : draw.narrower(shape), right.low, right.high);
            const Number number = draw.dtype == DType::kBool     ? Number(true)
                                  : kFloats.contains(draw.dtype) ? Number(1.5)
                                                                 : Number(3);
            const auto beside = [real = kFloats.contains(draw.dtype)](Aten x) {
              return at::scalar_tensor(real ? 1.5 : 3, x.scalar_type());
            };
            switch (draw.between(0, 4)) {
              case 0:
                return {{a},
                        [=](Ours in) { return ours(in[0], number); },
                        [=](Theirs in) { return theirs(in[0], beside(in[0])); }};
              case 1:
                return {{b},
                        [=](Ours in) { return ours(number, in[0]); },
                        [=](Theirs in) { return theirs(beside(in[0]), in[0]); }};
              default:
                return {{a, b},
                        [=](Ours in) { return ours(in[0], in[1]); },
                        [=](Theirs in) { return theirs(in[0], in[1]); }};
            }
          }};
}

Case logical(const char* name, Tensor (*ours)(const Tensor&, const Tensor&),
             at::Tensor (*theirs)(Aten, Aten)) {
  return {name, kCoreDTypes, kSpecialValues, [=](Draw& draw) {
            const Shape shape = draw.shape();
            return Sample{
                {draw.values(shape, -0.2, 0.2), draw.values(draw.narrower(shape), -0.2, 0.2)},
                [=](Ours in) { return ours(in[0], in[1]); },
                [=](Theirs in) { return theirs(in[0], in[1]); }};
          }};
}

void add_unary(std::vector<Case>& cases) {
  cases.insert(
      cases.end(),
      {
          unary("neg", kNumbers, neg, at::neg),
          unary("abs", kNumbers, abs, at::abs),
          unary("sign", kNumbers, sign, at::sign),
          unary("floor", kFloats, floor, at::floor),
          unary("ceil", kFloats, ceil, at::ceil),
          unary("round", kFloats, round, at::round),
          unary("trunc", kFloats, trunc, at::trunc),
          unary("reciprocal", kFloats, reciprocal, at::reciprocal, kPositive),
          unary("sqrt", kCoreDTypes, sqrt, at::sqrt, kPositive),
          unary("rsqrt", kFloats, rsqrt, at::rsqrt, kPositive),
          unary("exp", kFloats, exp, at::exp),
          unary("expm1", kFloats, expm1, at::expm1),
          unary("log", kFloats, log, at::log, kPositive),
          unary("log1p", kFloats, log1p, at::log1p, kPositive),
          unary("log2", kFloats, log2, at::log2, kPositive),
          unary("log10", kFloats, log10, at::log10, kPositive),
          unary("sin", kCoreDTypes, sin, at::sin),
          unary("cos", kFloats, cos, at::cos),
          unary("tan", kFloats, tan, at::tan, kUnit),
          unary("asin", kFloats, asin, at::asin, kUnit),
          unary("acos", kFloats, acos, at::acos, kUnit),
          unary("atan", kFloats, atan, at::atan),
          unary("sinh", kFloats, sinh, at::sinh),
          unary("cosh", kFloats, cosh, at::cosh),
          unary("tanh", kFloats, tanh, at::tanh),
          unary("erf", kFloats, erf, at::erf),
          unary("relu", kNumbers, relu, at::relu),
          unary("sigmoid", kFloats, sigmoid, at::sigmoid),
          unary("silu", kFloats, silu, at::silu),
          unary("softplus", kFloats, softplus, [](Aten x) { return at::softplus(x); }),
          // ATen's own gelu of infinity is infinity or NaN, by the dtype.
          unary(
              "gelu", kFloats, gelu, [](Aten x) { return at::gelu(x); }, {-6, 6}, 0),
          unary("gelu_tanh", kFloats, gelu_tanh, [](Aten x) { return at::gelu(x, "tanh"); }),
          unary(
              "leaky_relu", kFloats, [](const Tensor& x) { return leaky_relu(x, 0.25); },
              [](Aten x) { return at::leaky_relu(x, 0.25); }),
          unary("square", kNumbers, square, at::square),
          unary("bitwise_not", kBits, bitwise_not, at::bitwise_not),
          unary("logical_not", kCoreDTypes, logical_not, at::logical_not, {-0.2, 0.2}),
          unary("isnan", kCoreDTypes, isnan, at::isnan),
          unary("isinf", kCoreDTypes, isinf, at::isinf),
          unary(
              "clamp", kNumbers, [](const Tensor& x) { return clamp(x, 0, 1); },
              [](Aten x) { return at::clamp(x, 0, 1); }),
          unary(
              "clamp_above", kNumbers, [](const Tensor& x) { return clamp(x, {}, 1); },
              [](Aten x) { return at::clamp_max(x, 1); }),
      });
}

void add_binary(std::vector<Case>& cases) {
  constexpr Range kDivisor{0.5, 3};
  constexpr Range kNegativeDivisor{-3, -0.5};
  constexpr Range kShift{-0.3, 7};
  constexpr Range kFew{0, 0.4};
  // ATen has no gradient for it.
  const auto floor_quotient = [](Aten a, Aten b) { return at::div(a, b, "floor"); };
  cases.insert(
      cases.end(),
      {
          binary("add", kCoreDTypes, add, [](Aten a, Aten b) { return a + b; }),
          binary("subtract", kNumbers, subtract, [](Aten a, Aten b) { return a - b; }),
          binary("multiply", kCoreDTypes, multiply, at::mul),
          binary("divide", kNumbers, divide, at::div, {}, kDivisor),
          binary("floor_divide", kNumbers, floor_divide, floor_quotient, {}, kDivisor),
          binary("floor_divide_negative", kFloats | kSigned, floor_divide, floor_quotient, {},
                 kNegativeDivisor),
          binary("remainder", kNumbers, remainder, at::remainder, {}, kDivisor),
          binary("remainder_negative", kFloats | kSigned, remainder, at::remainder, {},
                 kNegativeDivisor),
          binary("pow", kFloats, pow, at::pow, kPositive),
          binary("pow_of_integers", kIntegers, pow, at::pow, {-0.4, 0.4}, {-0.3, 0.8}),
          binary("atan2", kFloats, atan2, at::atan2, kPositive),
          binary("maximum", kCoreDTypes, maximum, at::maximum),
          binary("minimum", kCoreDTypes, minimum, at::minimum),
          binary("bitwise_and", kBits, bitwise_and, at::bitwise_and),
          binary("bitwise_or", kBits, bitwise_or, at::bitwise_or),
          binary("bitwise_xor", kBits, bitwise_xor, at::bitwise_xor),
          binary("left_shift", kIntegers, left_shift, at::bitwise_left_shift, {}, kShift),
          binary("right_shift", kIntegers, right_shift, at::bitwise_right_shift, {}, kShift),
          binary("equal", kCoreDTypes, equal, at::eq, kFew, kFew),
          binary("not_equal", kCoreDTypes, not_equal, at::ne, kFew, kFew),
          binary("less", kCoreDTypes, less, at::lt, kFew, kFew),
          binary("less_equal", kCoreDTypes, less_equal, at::le, kFew, kFew),
          binary("greater", kCoreDTypes, greater, at::gt, kFew, kFew),
          binary("greater_equal", kCoreDTypes, greater_equal, at::ge, kFew, kFew),
          logical("logical_and", logical_and, at::logical_and),
          logical("logical_or", logical_or, at::logical_or),
          logical("logical_xor", logical_xor, at::logical_xor),
      });
}

}  // namespace

void add_elementwise_cases(std::vector<Case>& cases) {
  add_unary(cases);
  add_binary(cases);
  cases.push_back({"where", kCoreDTypes, kSpecialValues, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     return Sample{{draw.mask(draw.narrower(shape)), draw.values(shape),
                                    draw.values(draw.narrower(shape))},
                                   [](Ours in) { return where(in[0], in[1], in[2]); },
                                   [](Theirs in) { return at::where(in[0], in[1], in[2]); }};
                   }});
  cases.push_back({"mask_where", kCoreDTypes, kSpecialValues, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     return Sample{{draw.values(shape), draw.mask(draw.narrower(shape)),
                                    draw.values(draw.narrower(shape))},
                                   [](Ours in) { return mask_where(in[0], in[1], in[2]); },
                                   [](Theirs in) { return at::where(in[1], in[2], in[0]); }};
                   }});
  cases.push_back({"mask_fill", kCoreDTypes, kSpecialValues, [](Draw& draw) {
                     const Shape shape = draw.shape();
                     return Sample{{draw.values(shape), draw.mask(draw.narrower(shape))},
                                   [](Ours in) { return mask_fill(in[0], in[1], 7); },
                                   [](Theirs in) { return in[0].masked_fill(in[1], 7); }};
                   }});
  // There and back, so that the result has the dtype under test.
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    const auto via = DType(i);
    if (!kCoreDTypes.contains(via)) continue;
    cases.push_back(
        {concat("astype_", via), kCoreDTypes,
         kNoDifferences | (kFloats.contains(via) ? unsigned{kSpecialValues} : 0U),
         [via](Draw& draw) {
           return Sample{{draw.values(draw.shape(),
                                      kSigned.contains(via) || kFloats.contains(via) ? -9 : 0, 9)},
                         [via](Ours in) { return in[0].astype(via).astype(in[0].dtype()); },
                         [via](Theirs in) {
                           return in[0].to(libtorch::to_aten(via)).to(in[0].scalar_type());
                         }};
         }});
  }
}

}  // namespace teletensor::testing
