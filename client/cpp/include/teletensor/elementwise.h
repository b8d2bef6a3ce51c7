// These ops work element by element. Arguments broadcast and dtypes promote as in PyTorch. An op
// that needs floats converts integers to float32.
#pragma once

#include "teletensor/tensor.h"

namespace teletensor {

namespace detail {
// These find the op, its dtypes and its gradient in the table of ops.
TELETENSOR_API Tensor unary(std::string_view op, const Tensor& x);
TELETENSOR_API Tensor binary(std::string_view op, const Value& a, const Value& b);
}  // namespace detail

inline Tensor neg(const Tensor& x) { return detail::unary("neg", x); }
inline Tensor abs(const Tensor& x) { return detail::unary("abs", x); }
inline Tensor sign(const Tensor& x) { return detail::unary("sign", x); }
inline Tensor floor(const Tensor& x) { return detail::unary("floor", x); }
inline Tensor ceil(const Tensor& x) { return detail::unary("ceil", x); }
inline Tensor round(const Tensor& x) { return detail::unary("round", x); }
inline Tensor trunc(const Tensor& x) { return detail::unary("trunc", x); }
inline Tensor reciprocal(const Tensor& x) { return detail::unary("reciprocal", x); }
inline Tensor sqrt(const Tensor& x) { return detail::unary("sqrt", x); }
inline Tensor rsqrt(const Tensor& x) { return detail::unary("rsqrt", x); }
inline Tensor exp(const Tensor& x) { return detail::unary("exp", x); }
inline Tensor expm1(const Tensor& x) { return detail::unary("expm1", x); }
inline Tensor log(const Tensor& x) { return detail::unary("log", x); }
inline Tensor log1p(const Tensor& x) { return detail::unary("log1p", x); }
inline Tensor log2(const Tensor& x) { return detail::unary("log2", x); }
inline Tensor log10(const Tensor& x) { return detail::unary("log10", x); }
inline Tensor sin(const Tensor& x) { return detail::unary("sin", x); }
inline Tensor cos(const Tensor& x) { return detail::unary("cos", x); }
inline Tensor tan(const Tensor& x) { return detail::unary("tan", x); }
inline Tensor asin(const Tensor& x) { return detail::unary("asin", x); }
inline Tensor acos(const Tensor& x) { return detail::unary("acos", x); }
inline Tensor atan(const Tensor& x) { return detail::unary("atan", x); }
inline Tensor sinh(const Tensor& x) { return detail::unary("sinh", x); }
inline Tensor cosh(const Tensor& x) { return detail::unary("cosh", x); }
inline Tensor tanh(const Tensor& x) { return detail::unary("tanh", x); }
inline Tensor erf(const Tensor& x) { return detail::unary("erf", x); }
inline Tensor relu(const Tensor& x) { return detail::unary("relu", x); }
inline Tensor sigmoid(const Tensor& x) { return detail::unary("sigmoid", x); }
inline Tensor silu(const Tensor& x) { return detail::unary("silu", x); }
inline Tensor softplus(const Tensor& x) { return detail::unary("softplus", x); }
inline Tensor gelu(const Tensor& x) { return detail::unary("gelu", x); }
inline Tensor gelu_tanh(const Tensor& x) { return detail::unary("gelu_tanh", x); }
inline Tensor isnan(const Tensor& x) { return detail::unary("isnan", x); }
inline Tensor isinf(const Tensor& x) { return detail::unary("isinf", x); }
inline Tensor square(const Tensor& x) { return detail::binary("pow", x, 2); }
TELETENSOR_API Tensor leaky_relu(const Tensor& x, double slope = 0.01);

inline Tensor add(const Value& a, const Value& b) { return detail::binary("add", a, b); }
inline Tensor subtract(const Value& a, const Value& b) { return detail::binary("subtract", a, b); }
inline Tensor multiply(const Value& a, const Value& b) { return detail::binary("multiply", a, b); }
inline Tensor divide(const Value& a, const Value& b) { return detail::binary("divide", a, b); }
inline Tensor floor_divide(const Value& a, const Value& b) {
  return detail::binary("floor_divide", a, b);
}
inline Tensor remainder(const Value& a, const Value& b) {
  return detail::binary("remainder", a, b);
}
inline Tensor pow(const Value& a, const Value& b) { return detail::binary("pow", a, b); }
inline Tensor atan2(const Value& a, const Value& b) { return detail::binary("atan2", a, b); }
inline Tensor maximum(const Value& a, const Value& b) { return detail::binary("maximum", a, b); }
inline Tensor minimum(const Value& a, const Value& b) { return detail::binary("minimum", a, b); }
inline Tensor bitwise_and(const Value& a, const Value& b) {
  return detail::binary("bitwise_and", a, b);
}
inline Tensor bitwise_or(const Value& a, const Value& b) {
  return detail::binary("bitwise_or", a, b);
}
inline Tensor bitwise_xor(const Value& a, const Value& b) {
  return detail::binary("bitwise_xor", a, b);
}
inline Tensor left_shift(const Value& a, const Value& b) {
  return detail::binary("left_shift", a, b);
}
inline Tensor right_shift(const Value& a, const Value& b) {
  return detail::binary("right_shift", a, b);
}
inline Tensor equal(const Value& a, const Value& b) { return detail::binary("equal", a, b); }
inline Tensor not_equal(const Value& a, const Value& b) {
  return detail::binary("not_equal", a, b);
}
inline Tensor less(const Value& a, const Value& b) { return detail::binary("less", a, b); }
inline Tensor less_equal(const Value& a, const Value& b) {
  return detail::binary("less_equal", a, b);
}
inline Tensor greater(const Value& a, const Value& b) { return less(b, a); }
inline Tensor greater_equal(const Value& a, const Value& b) { return less_equal(b, a); }

TELETENSOR_API Tensor bitwise_not(const Tensor& x);
inline Tensor logical_not(const Tensor& x) { return equal(x, false); }
inline Tensor logical_and(const Tensor& a, const Tensor& b) {
  return bitwise_and(a.astype(DType::kBool), b.astype(DType::kBool));
}
inline Tensor logical_or(const Tensor& a, const Tensor& b) {
  return bitwise_or(a.astype(DType::kBool), b.astype(DType::kBool));
}
inline Tensor logical_xor(const Tensor& a, const Tensor& b) {
  return bitwise_xor(a.astype(DType::kBool), b.astype(DType::kBool));
}

TELETENSOR_API Tensor where(const Tensor& condition, const Value& a, const Value& b);
// `value` where the mask holds, and x elsewhere. The result has x's shape and dtype.
TELETENSOR_API Tensor mask_where(const Tensor& x, const Tensor& mask, const Value& value);
inline Tensor mask_fill(const Tensor& x, const Tensor& mask, Number value) {
  return mask_where(x, mask, value);
}
// `{}` leaves a side open. NaN stays NaN.
TELETENSOR_API Tensor clamp(const Tensor& x, std::optional<Number> low, std::optional<Number> high);

inline Tensor operator-(const Tensor& x) { return neg(x); }
inline Tensor operator~(const Tensor& x) { return bitwise_not(x); }
inline Tensor operator!(const Tensor& x) { return logical_not(x); }
inline Tensor operator+(const Value& a, const Value& b) { return add(a, b); }
inline Tensor operator-(const Value& a, const Value& b) { return subtract(a, b); }
inline Tensor operator*(const Value& a, const Value& b) { return multiply(a, b); }
inline Tensor operator/(const Value& a, const Value& b) { return divide(a, b); }
inline Tensor operator%(const Value& a, const Value& b) { return remainder(a, b); }
inline Tensor operator&(const Value& a, const Value& b) { return bitwise_and(a, b); }
inline Tensor operator|(const Value& a, const Value& b) { return bitwise_or(a, b); }
inline Tensor operator^(const Value& a, const Value& b) { return bitwise_xor(a, b); }
inline Tensor operator==(const Value& a, const Value& b) { return equal(a, b); }
inline Tensor operator!=(const Value& a, const Value& b) { return not_equal(a, b); }
inline Tensor operator<(const Value& a, const Value& b) { return less(a, b); }
inline Tensor operator<=(const Value& a, const Value& b) { return less_equal(a, b); }
inline Tensor operator>(const Value& a, const Value& b) { return greater(a, b); }
inline Tensor operator>=(const Value& a, const Value& b) { return greater_equal(a, b); }

}  // namespace teletensor
