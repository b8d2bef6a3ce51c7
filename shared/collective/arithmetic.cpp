#include "shared/collective/arithmetic.h"

#include <type_traits>

#include "shared/tensor/dtype.h"
#include "shared/tensor/small_float.h"

namespace teletensor::collective {
namespace {

// How a dtype is stored, and what it is computed in.
template <class T>
struct Plain {
  using Stored = T;
  static T load(T value) { return value; }
  static T store(T value) { return value; }
};

struct Boolean {
  using Stored = std::uint8_t;
  static int load(Stored value) { return value != 0 ? 1 : 0; }
  static Stored store(int value) { return value != 0 ? 1 : 0; }
};

template <float (*Decode)(std::uint32_t), std::uint16_t (*Encode)(float)>
struct Half {
  using Stored = std::uint16_t;
  static float load(Stored code) { return Decode(code); }
  static Stored store(float value) { return Encode(value); }
};

template <class Visit>
void with_format(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kBool:
      return visit(Boolean());
    case DType::kU8:
      return visit(Plain<std::uint8_t>());
    case DType::kU16:
      return visit(Plain<std::uint16_t>());
    case DType::kU32:
      return visit(Plain<std::uint32_t>());
    case DType::kU64:
      return visit(Plain<std::uint64_t>());
    case DType::kI8:
      return visit(Plain<std::int8_t>());
    case DType::kI16:
      return visit(Plain<std::int16_t>());
    case DType::kI32:
      return visit(Plain<std::int32_t>());
    case DType::kI64:
      return visit(Plain<std::int64_t>());
    case DType::kF16:
      return visit(Half<decode_f16, encode_f16>());
    case DType::kBF16:
      return visit(Half<decode_bf16, encode_bf16>());
    case DType::kF32:
      return visit(Plain<float>());
    case DType::kF64:
      return visit(Plain<double>());
    default:
      throw Error(ErrorKind::kType, dtype, " has no arithmetic");
  }
}

template <class Format, class Function>
void apply(char* out, const char* left, const char* right, std::size_t count, Function function) {
  using Stored = typename Format::Stored;
  auto* const results = reinterpret_cast<Stored*>(out);
  const auto* const a = reinterpret_cast<const Stored*>(left);
  const auto* const b = reinterpret_cast<const Stored*>(right);
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i)
    results[i] = Format::store(function(Format::load(a[i]), Format::load(b[i])));
}

// Integer sums and products are taken unsigned, where overflow is defined.
template <class T>
auto wrapping(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    return std::common_type_t<std::make_unsigned_t<T>, unsigned>(std::make_unsigned_t<T>(value));
  }
}

}  // namespace

void check_reducible(DType dtype, Reduction reduction) {
  const auto require = [&](DTypes allowed, std::string_view what) {
    if (allowed.contains(dtype)) return;
    throw Error(ErrorKind::kType, reduction, " needs ", what, ", not ", dtype,
                "; convert the tensor first");
  };
  if (reduction == Reduction::kMean) require(kFloats, "floats");
  if (reduction >= Reduction::kAnd) require(kBits, "integers or booleans");
  require(kCoreDTypes, "booleans, integers or floats of 16 bits or more");
}

void combine(DType dtype, Reduction reduction, char* out, const char* left, const char* right,
             std::size_t count) {
  with_format(dtype, [&]<class Format>(Format) {
    using T = decltype(Format::load({}));
    const auto with = [&](auto function) { apply<Format>(out, left, right, count, function); };
    if (reduction <= Reduction::kMean) with([](T a, T b) { return T(wrapping(a) + wrapping(b)); });
    if (reduction == Reduction::kProduct)
      with([](T a, T b) { return T(wrapping(a) * wrapping(b)); });
    if (reduction == Reduction::kMin) with([](T a, T b) { return b < a || std::isnan(b) ? b : a; });
    if (reduction == Reduction::kMax) with([](T a, T b) { return b > a || std::isnan(b) ? b : a; });
    if constexpr (std::is_integral_v<T>) {
      if (reduction == Reduction::kAnd) with([](T a, T b) { return T(a & b); });
      if (reduction == Reduction::kOr) with([](T a, T b) { return T(a | b); });
      if (reduction == Reduction::kXor) with([](T a, T b) { return T(a ^ b); });
    }
  });
}

void divide(DType dtype, char* out, const char* in, std::size_t count, std::uint32_t divisor) {
  with_format(dtype, [&]<class Format>(Format) {
    using T = decltype(Format::load({}));
    if constexpr (std::is_floating_point_v<T>)
      apply<Format>(out, in, in, count, [by = T(divisor)](T a, T) { return a / by; });
  });
}

}  // namespace teletensor::collective
