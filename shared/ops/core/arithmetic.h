// This is the scalar arithmetic of the ops. Kernels compute in one of four types: float (also for
// the 16-bit floats), double, uint64_t (for that dtype alone) and int64_t (for the other integers
// and bool). Nothing here is undefined for any input: integers wrap, as in PyTorch.
//
// The wgpu backend calls the ops with symbols in place of numbers, to write their shaders. So an op
// uses only operators and the functions here, calls those with no namespace, and has `choose` in
// place of a branch.
#pragma once

#include <concepts>
#include <type_traits>

#include "shared/tensor/small_float.h"

namespace teletensor::ops {

using std::acos, std::asin, std::atan, std::atan2, std::ceil, std::cos, std::cosh, std::erf,
    std::erfc, std::exp, std::expm1, std::floor, std::log, std::log10, std::log1p, std::log2,
    std::rint, std::sin, std::sinh, std::sqrt, std::tan, std::tanh, std::trunc;

template <class T>
inline constexpr bool kIsReal = std::is_floating_point_v<T>;

// The type in which T's sums and products are defined.
template <class T>
using Wrapping = std::conditional_t<kIsReal<T>, T, std::uint64_t>;

// Both values are computed.
template <class T>
TT_HOST_DEVICE T choose(bool condition, T a, T b) {
  return condition ? a : b;
}

template <class T>
TT_HOST_DEVICE T plus(T a, T b) {
  return T(Wrapping<T>(a) + Wrapping<T>(b));
}

template <class T>
TT_HOST_DEVICE T times(T a, T b) {
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}

template <class T>
TT_HOST_DEVICE T negated(T x) {
  return T(-Wrapping<T>(x));
}

template <class T>
TT_HOST_DEVICE bool is_nan(T x) {
  if constexpr (kIsReal<T>) return std::isnan(x);
  return false;
}

template <class T>
TT_HOST_DEVICE bool is_inf(T x) {
  if constexpr (kIsReal<T>) return std::isinf(x);
  return false;
}

template <class T>
TT_HOST_DEVICE bool is_negative(T x) {
  if constexpr (std::is_signed_v<T>) return x < 0;
  return false;
}

// NaN wins both.
template <class T>
TT_HOST_DEVICE T larger(T a, T b) {
  return a > b || is_nan(a) ? a : b;
}

template <class T>
TT_HOST_DEVICE T smaller(T a, T b) {
  return a < b || is_nan(a) ? a : b;
}

// A count that is negative or too large shifts every bit out.
template <class T>
TT_HOST_DEVICE T shifted_left(T x, T count) {
  return std::uint64_t(count) < 64 ? T(std::uint64_t(x) << count) : 0;
}

template <class T>
TT_HOST_DEVICE T shifted_right(T x, T count) {
  return std::uint64_t(count) < 64 ? x >> count : negated(T(is_negative(x)));
}

// A float becomes an integer by truncation. One out of range saturates at 64 bits, and NaN is 0.
template <class To, class From>
TT_HOST_DEVICE To convert(From x) {
  if constexpr (kIsReal<From> && !kIsReal<To>) {
    if (is_nan(x)) return 0;
    if (x <= From(-0x1p63)) return To(INT64_MIN);
    if (x < From(0x1p63)) return To(std::int64_t(x));
    if (std::is_signed_v<To>) return To(INT64_MAX);
    return To(x < From(0x1p64) ? std::uint64_t(x) : UINT64_MAX);
  } else {
    return To(x);
  }
}

// The remainder that takes the divisor's sign. An integer divisor is not 0.
template <class T>
TT_HOST_DEVICE T floor_remainder(T a, T b) {
  T rest = 0;
  if constexpr (kIsReal<T>) {
    rest = std::fmod(a, b);
  } else if (!is_negative(b) || b != T(-1)) {
    rest = a % b;
  }
  return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
}

template <class T>
TT_HOST_DEVICE T floor_quotient(T a, T b) {
  if constexpr (kIsReal<T>) {
    if (b == 0) return a / b;
    // Rounding a / b first could cross a whole number.
    const T rest = std::fmod(a, b);
    return std::rint((a - rest) / b) - T(rest != 0 && is_negative(rest) != is_negative(b));
  } else {
    if (is_negative(b) && b == T(-1)) return negated(a);
    return (a / b) - T(a % b != 0 && is_negative(a) != is_negative(b));
  }
}

template <class T>
TT_HOST_DEVICE T power(T base, T exponent) {
  if constexpr (kIsReal<T>) {
    return exponent == 2 ? base * base : std::pow(base, exponent);
  } else {
    if (is_negative(exponent) && base != 1 && base != T(-1)) return 0;
    T result = 1;
    for (auto bits = std::uint64_t(exponent); bits != 0; bits >>= 1, base = times(base, base)) {
      if ((bits & 1) != 0) result = times(result, base);
    }
    return result;
  }
}

}  // namespace teletensor::ops
