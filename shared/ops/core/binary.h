// These are the elementwise ops of two values. shared/ops/core/elementwise.h says how to add one.
#pragma once

#include "shared/ops/core/elementwise.h"

namespace teletensor::ops {

struct Add {
  static constexpr OpInfo info = binary("add", "add.Tensor", kCoreDTypes, "a + b.");
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return plus(a, b);
  }
  static auto gradient_a(const auto& s) { return s.grad; }
  static auto gradient_b(const auto& s) { return s.grad; }
};

struct Subtract {
  static constexpr OpInfo info = binary("subtract", "sub.Tensor", kNumbers, "a - b.");
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return plus(a, negated(b));
  }
  static auto gradient_a(const auto& s) { return s.grad; }
  static auto gradient_b(const auto& s) { return -s.grad; }
};

struct Multiply {
  static constexpr OpInfo info = binary("multiply", "mul.Tensor", kCoreDTypes, "a * b.", kOther);
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return times(a, b);
  }
  static auto gradient_a(const auto& s) { return s.grad * s.b(); }
  static auto gradient_b(const auto& s) { return s.grad * s.a(); }
};

struct Divide {
  static constexpr OpInfo info = binary("divide", "div.Tensor", kFloats, "a / b.", kInputs);
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return a / b;
  }
  static auto gradient_a(const auto& s) { return s.grad / s.b(); }
  static auto gradient_b(const auto& s) { return -s.grad * (s.a() / s.b() / s.b()); }
};

struct FloorDivide {
  static constexpr OpInfo info = binary("floor_divide", "floor_divide", kNumbers,
                                        "a / b, rounded down. An integer b of 0 is an error.");
  static constexpr bool kDividesIntegers = true;
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return floor_quotient(a, b);
  }
  static auto gradient_a(const auto& s) { return zeros_like(s.grad); }
  static auto gradient_b(const auto& s) { return zeros_like(s.grad); }
};

struct Remainder {
  static constexpr OpInfo info = binary("remainder", "remainder.Tensor", kNumbers,
                                        "What floor_divide leaves, with the sign of b.", kInputs);
  static constexpr bool kDividesIntegers = true;
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return floor_remainder(a, b);
  }
  static auto gradient_a(const auto& s) { return s.grad; }
  static auto gradient_b(const auto& s) { return -s.grad * floor_divide(s.a(), s.b()); }
};

struct Pow {
  static constexpr OpInfo info =
      binary("pow", "pow.Tensor_Tensor", kNumbers, "a to the b.", kEverything);
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return power(a, b);
  }
  static auto gradient_a(const auto& s) {
    const auto b = s.spread(s.b());
    return where(b == 0, 0, s.grad * b * pow(s.a(), b - 1));
  }
  static auto gradient_b(const auto& s) {
    const auto a = s.spread(s.a());
    return where((a == 0) & (s.b() >= 0), 0, s.grad * s.y() * log(a));
  }
};

struct Atan2 {
  static constexpr OpInfo info =
      binary("atan2", "atan2", kFloats, "The angle of the point (b, a).", kInputs);
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return atan2(a, b);
  }
  static auto gradient_a(const auto& s) {
    return s.grad * s.b() / (pow(s.spread(s.a()), 2) + pow(s.spread(s.b()), 2));
  }
  static auto gradient_b(const auto& s) {
    return -s.grad * s.a() / (pow(s.spread(s.a()), 2) + pow(s.spread(s.b()), 2));
  }
};

struct Maximum {
  static constexpr OpInfo info =
      binary("maximum", "maximum", kCoreDTypes, "The larger; NaN if either is.", kInputs);
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return larger(a, b);
  }
  static auto gradient_a(const auto& s) {
    return where(s.a() < s.b(), 0, where(s.a() == s.b(), s.grad / 2, s.grad));
  }
  static auto gradient_b(const auto& s) {
    return where(s.a() > s.b(), 0, where(s.a() == s.b(), s.grad / 2, s.grad));
  }
};

struct Minimum {
  static constexpr OpInfo info =
      binary("minimum", "minimum", kCoreDTypes, "The smaller; NaN if either is.", kInputs);
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return smaller(a, b);
  }
  static auto gradient_a(const auto& s) { return Maximum::gradient_b(s); }
  static auto gradient_b(const auto& s) { return Maximum::gradient_a(s); }
};

struct BitwiseAnd {
  static constexpr OpInfo info =
      binary("bitwise_and", "bitwise_and.Tensor", kBits, "The bits that both have.");
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return a & b;
  }
};

struct BitwiseOr {
  static constexpr OpInfo info =
      binary("bitwise_or", "bitwise_or.Tensor", kBits, "The bits that either has.");
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return a | b;
  }
};

struct BitwiseXor {
  static constexpr OpInfo info =
      binary("bitwise_xor", "bitwise_xor.Tensor", kBits, "The bits that only one has.");
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return a ^ b;
  }
};

struct LeftShift {
  static constexpr OpInfo info = binary("left_shift", "bitwise_left_shift.Tensor", kIntegers,
                                        "a << b; 0 if b is negative or too large.");
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return shifted_left(a, b);
  }
};

struct RightShift {
  static constexpr OpInfo info =
      binary("right_shift", "bitwise_right_shift.Tensor", kIntegers, "a >> b, keeping the sign.");
  template <class T>
  TT_HOST_DEVICE T operator()(T a, T b) const {
    return shifted_right(a, b);
  }
};

struct Equal {
  static constexpr OpInfo info = predicate(binary("equal", "eq.Tensor", kCoreDTypes, "a == b."));
  template <class T>
  TT_HOST_DEVICE auto operator()(T a, T b) const {
    return a == b;
  }
};

struct NotEqual {
  static constexpr OpInfo info =
      predicate(binary("not_equal", "ne.Tensor", kCoreDTypes, "a != b."));
  template <class T>
  TT_HOST_DEVICE auto operator()(T a, T b) const {
    return a != b;
  }
};

struct Less {
  static constexpr OpInfo info = predicate(binary("less", "lt.Tensor", kCoreDTypes, "a < b."));
  template <class T>
  TT_HOST_DEVICE auto operator()(T a, T b) const {
    return a < b;
  }
};

struct LessEqual {
  static constexpr OpInfo info =
      predicate(binary("less_equal", "le.Tensor", kCoreDTypes, "a <= b."));
  template <class T>
  TT_HOST_DEVICE auto operator()(T a, T b) const {
    return a <= b;
  }
};

struct Where {
  static Layouts shape(const Arguments& call, DType dtype) {
    require_dtype(call.tensor(0), {DType::kBool}, "the condition");
    return broadcast_all(call, dtype);
  }
  static constexpr OpInfo info{"where", "tensor condition, value a, value b", kCoreDTypes, shape,
                               "a where the condition holds, and b elsewhere."};
};

inline constexpr OpList<Add, Subtract, Multiply, Divide, FloorDivide, Remainder, Pow, Atan2,
                        Maximum, Minimum, BitwiseAnd, BitwiseOr, BitwiseXor, LeftShift, RightShift,
                        Equal, NotEqual, Less, LessEqual, Where>
    kBinaryOps;

}  // namespace teletensor::ops
