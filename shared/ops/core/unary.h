// These are the elementwise ops of one tensor. shared/ops/core/elementwise.h says how to add one.
#pragma once

#include <numbers>

#include "shared/ops/core/elementwise.h"

namespace teletensor::ops {

inline constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
// GPT-2's 0.5 * (1 + tanh(u)) is sigmoid(2 * u), and these are the coefficients of 2 * u.
inline constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

struct Neg {
  static constexpr OpInfo info = unary("neg", kNumbers, "-x.");
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return negated(x);
  }
  static auto gradient(const auto& s) { return -s.grad; }
};

struct Abs {
  static constexpr OpInfo info = unary("abs", kNumbers, "The magnitude of x.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return choose(x > 0, x, plus(T(0), negated(x)));
  }
  static auto gradient(const auto& s) { return s.grad * sign(s.x()); }
};

struct Sign {
  static constexpr OpInfo info = unary("sign", kNumbers, "-1, 0 or 1; 0 for NaN.");
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return T(x > 0) - T(is_negative(x));
  }
  static auto gradient(const auto& s) { return zeros_like(s.grad); }
};

struct Floor {
  static constexpr OpInfo info = unary("floor", kFloats, "Rounds down.");
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return floor(x);
  }
  static auto gradient(const auto& s) { return zeros_like(s.grad); }
};

struct Ceil {
  static constexpr OpInfo info = unary("ceil", kFloats, "Rounds up.");
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return ceil(x);
  }
  static auto gradient(const auto& s) { return zeros_like(s.grad); }
};

struct Round {
  static constexpr OpInfo info = unary("round", kFloats, "Rounds to nearest, ties to even.");
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return rint(x);
  }
  static auto gradient(const auto& s) { return zeros_like(s.grad); }
};

struct Trunc {
  static constexpr OpInfo info = unary("trunc", kFloats, "Rounds toward zero.");
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return trunc(x);
  }
  static auto gradient(const auto& s) { return zeros_like(s.grad); }
};

struct Reciprocal {
  static constexpr OpInfo info = unary("reciprocal", kFloats, "1 / x.", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return 1 / x;
  }
  static auto gradient(const auto& s) { return -s.grad * s.y() * s.y(); }
};

struct Sqrt {
  static constexpr OpInfo info = unary("sqrt", kFloats, "The square root.", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return sqrt(x);
  }
  static auto gradient(const auto& s) { return s.grad / (2 * s.y()); }
};

struct Rsqrt {
  static constexpr OpInfo info = unary("rsqrt", kFloats, "1 / sqrt(x).", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return 1 / sqrt(x);
  }
  static auto gradient(const auto& s) { return -0.5 * s.grad * s.y() * s.y() * s.y(); }
};

struct Exp {
  static constexpr OpInfo info = unary("exp", kFloats, "e to the x.", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return exp(x);
  }
  static auto gradient(const auto& s) { return s.grad * s.y(); }
};

struct Expm1 {
  static constexpr OpInfo info = unary("expm1", kFloats, "exp(x) - 1, precise near 0.", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return expm1(x);
  }
  static auto gradient(const auto& s) { return s.grad * (s.y() + 1); }
};

struct Log {
  static constexpr OpInfo info = unary("log", kFloats, "The natural logarithm.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return log(x);
  }
  static auto gradient(const auto& s) { return s.grad / s.x(); }
};

struct Log1p {
  static constexpr OpInfo info = unary("log1p", kFloats, "log(1 + x), precise near 0.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return log1p(x);
  }
  static auto gradient(const auto& s) { return s.grad / (s.x() + 1); }
};

struct Log2 {
  static constexpr OpInfo info = unary("log2", kFloats, "The logarithm to base 2.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return log2(x);
  }
  static auto gradient(const auto& s) { return s.grad / (s.x() * std::numbers::ln2); }
};

struct Log10 {
  static constexpr OpInfo info = unary("log10", kFloats, "The logarithm to base 10.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return log10(x);
  }
  static auto gradient(const auto& s) { return s.grad / (s.x() * std::numbers::ln10); }
};

struct Sin {
  static constexpr OpInfo info = unary("sin", kFloats, "The sine.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return sin(x);
  }
  static auto gradient(const auto& s) { return s.grad * cos(s.x()); }
};

struct Cos {
  static constexpr OpInfo info = unary("cos", kFloats, "The cosine.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return cos(x);
  }
  static auto gradient(const auto& s) { return -s.grad * sin(s.x()); }
};

struct Tan {
  static constexpr OpInfo info = unary("tan", kFloats, "The tangent.", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return tan(x);
  }
  static auto gradient(const auto& s) { return s.grad * (1 + (s.y() * s.y())); }
};

struct Asin {
  static constexpr OpInfo info = unary("asin", kFloats, "The inverse sine.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return asin(x);
  }
  static auto gradient(const auto& s) { return s.grad * rsqrt(1 - (s.x() * s.x())); }
};

struct Acos {
  static constexpr OpInfo info = unary("acos", kFloats, "The inverse cosine.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return acos(x);
  }
  static auto gradient(const auto& s) { return -s.grad * rsqrt(1 - (s.x() * s.x())); }
};

struct Atan {
  static constexpr OpInfo info = unary("atan", kFloats, "The inverse tangent.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return atan(x);
  }
  static auto gradient(const auto& s) { return s.grad / (1 + (s.x() * s.x())); }
};

struct Sinh {
  static constexpr OpInfo info = unary("sinh", kFloats, "The hyperbolic sine.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return sinh(x);
  }
  static auto gradient(const auto& s) { return s.grad * cosh(s.x()); }
};

struct Cosh {
  static constexpr OpInfo info = unary("cosh", kFloats, "The hyperbolic cosine.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return cosh(x);
  }
  static auto gradient(const auto& s) { return s.grad * sinh(s.x()); }
};

struct Tanh {
  static constexpr OpInfo info = unary("tanh", kFloats, "The hyperbolic tangent.", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return tanh(x);
  }
  static auto gradient(const auto& s) { return s.grad * (1 - (s.y() * s.y())); }
};

struct Erf {
  static constexpr OpInfo info = unary("erf", kFloats, "The error function.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return erf(x);
  }
  static auto gradient(const auto& s) {
    return s.grad * exp(-s.x() * s.x()) * (2 * std::numbers::inv_sqrtpi);
  }
};

struct Relu {
  static constexpr OpInfo info = unary("relu", kNumbers, "max(x, 0).", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return larger(x, T(0));
  }
  static auto gradient(const auto& s) { return where(s.y() <= 0, 0, s.grad); }
};

struct Sigmoid {
  static constexpr OpInfo info = unary("sigmoid", kFloats, "1 / (1 + exp(-x)).", kOutput);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return 1 / (1 + exp(-x));
  }
  static auto gradient(const auto& s) { return s.grad * s.y() * (1 - s.y()); }
};

struct Silu {
  static constexpr OpInfo info = unary("silu", kFloats, "x * sigmoid(x).", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return x / (1 + exp(-x));
  }
  static auto gradient(const auto& s) {
    const auto gate = sigmoid(s.x());
    return s.grad * gate * (1 + (s.x() * (1 - gate)));
  }
};

struct Softplus {
  static constexpr OpInfo info =
      unary("softplus", kFloats, "log(1 + exp(x)), or x above 20.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return choose(x > 20, x, log1p(exp(x)));
  }
  static auto gradient(const auto& s) { return s.grad * sigmoid(s.x()); }
};

struct Gelu {
  static constexpr OpInfo info =
      unary("gelu", kFloats, "x times the normal distribution function at x.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return x * T(0.5) * erfc(x * T(-kSqrtHalf));
  }
  static auto gradient(const auto& s) {
    const auto density = exp(s.x() * s.x() * -0.5) * (kSqrtHalf * std::numbers::inv_sqrtpi);
    return s.grad * ((0.5 * erf(s.x() * kSqrtHalf)) + 0.5 + (s.x() * density));
  }
};

struct GeluTanh {
  static constexpr OpInfo info =
      unary("gelu_tanh", kFloats, "GPT-2's approximation of gelu.", kFirst);
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return x / (1 + exp(-x * (T(kGeluLinear) + (T(kGeluCubic) * x * x))));
  }
  static auto gradient(const auto& s) {
    const auto square = s.x() * s.x();
    const auto gate = sigmoid(s.x() * (kGeluLinear + (kGeluCubic * square)));
    return s.grad * gate * (1 + ((1 - gate) * s.x() * (kGeluLinear + (3 * kGeluCubic * square))));
  }
};

struct BitwiseNot {
  static constexpr OpInfo info = unary("bitwise_not", kIntegers, "Flips every bit.");
  template <class T>
  TT_HOST_DEVICE T operator()(T x) const {
    return ~x;
  }
};

struct IsNan {
  static constexpr OpInfo info = predicate(unary("isnan", kCoreDTypes, "Whether x is NaN."));
  template <class T>
  TT_HOST_DEVICE auto operator()(T x) const {
    return is_nan(x);
  }
};

struct IsInf {
  static constexpr OpInfo info = predicate(unary("isinf", kCoreDTypes, "Whether x is infinite."));
  template <class T>
  TT_HOST_DEVICE auto operator()(T x) const {
    return is_inf(x);
  }
};

inline constexpr OpList<Neg, Abs, Sign, Floor, Ceil, Round, Trunc, Reciprocal, Sqrt, Rsqrt, Exp,
                        Expm1, Log, Log1p, Log2, Log10, Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh,
                        Tanh, Erf, Relu, Sigmoid, Silu, Softplus, Gelu, GeluTanh, BitwiseNot, IsNan,
                        IsInf>
    kUnaryOps;

}  // namespace teletensor::ops
