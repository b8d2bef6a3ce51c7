#include "shared/backends/cpu/simd.h"

#include <algorithm>
#include <array>

#include "shared/backends/cpu/targets.h"
#include "shared/ops/core/unary.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shared/backends/cpu/simd.cpp"
#include <hwy/foreach_target.h>
// These come after it.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace teletensor::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Count = Simd::Count;
constexpr hn::ScalableTag<float> kTag;
using Floats = hn::Vec<decltype(kTag)>;
constexpr Count kLanes = hn::MaxLanes(kTag);

HWY_INLINE Floats all(float value) { return hn::Set(kTag, value); }

// Highway's functions leave NaN, and what lies outside their domains, to the caller.
HWY_INLINE Floats keep_nan(Floats x, Floats y) { return hn::IfThenElse(hn::IsNaN(x), x, y); }
HWY_INLINE Floats exp_of(Floats x) { return keep_nan(x, hn::Exp(kTag, hn::Min(x, all(104)))); }
// For x <= 0, in half the time. What would be subnormal is 0, and so is NaN.
HWY_INLINE Floats exp_of_negative(Floats x) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits.
  const Floats shifted = hn::MulAdd(x, all(std::numbers::log2e), all(0x1.8p23F));
  const Floats twos = shifted - all(0x1.8p23F);
  // In two parts, of which the first makes an exact product.
  const Floats rest = hn::NegMulAdd(twos, all(std::numbers::ln2 - 0.693359375),
                                    hn::NegMulAdd(twos, all(0.693359375F), x));
  // Taylor's series to the sixth power, which is within 1.7e-7 here.
  Floats series = hn::MulAdd(rest, all(1.0F / 720), all(1.0F / 120));
  series = hn::MulAdd(series, rest, all(1.0F / 24));
  series = hn::MulAdd(series, rest, all(1.0F / 6));
  series = hn::MulAdd(series, rest, all(0.5F));
  series = hn::MulAdd(hn::MulAdd(series, rest, all(1)), rest, all(1));
  const hn::RebindToSigned<decltype(kTag)> bits;
  const Floats power =
      hn::BitCast(kTag, hn::BitCast(bits, series) + hn::ShiftLeft<23>(hn::BitCast(bits, shifted)));
  return hn::IfThenElseZero(x > all(-86.5F), power);
}

HWY_INLINE Floats tanh_of(Floats x) { return keep_nan(x, hn::Tanh(kTag, x)); }

HWY_INLINE Floats log_of(Floats x) {
  const Floats outside =
      hn::IfThenElse(x == all(0), all(-INFINITY), hn::IfThenElse(x < all(0), all(NAN), x));
  return hn::IfThenElse(hn::And(x > all(0), x < all(INFINITY)), hn::Log(kTag, x), outside);
}

HWY_INLINE Floats larger(Floats a, Floats b) {
  return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b);
}
HWY_INLINE Floats smaller(Floats a, Floats b) {
  return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(a)), a, b);
}
HWY_INLINE Floats plus(Floats a, Floats b) { return a + b; }
HWY_INLINE Floats minus(Floats a, Floats b) { return a - b; }
HWY_INLINE Floats times(Floats a, Floats b) { return a * b; }
HWY_INLINE Floats over(Floats a, Floats b) { return a / b; }

HWY_INLINE Floats negated(Floats x) { return hn::Neg(x); }
HWY_INLINE Floats magnitude(Floats x) { return hn::Abs(x); }
HWY_INLINE Floats relu(Floats x) { return hn::IfThenZeroElse(x <= all(0), x); }
HWY_INLINE Floats root(Floats x) { return hn::Sqrt(x); }
HWY_INLINE Floats inverse(Floats x) { return all(1) / x; }
HWY_INLINE Floats inverse_root(Floats x) { return all(1) / hn::Sqrt(x); }
HWY_INLINE Floats sigmoid(Floats x) { return all(1) / (all(1) + exp_of(hn::Neg(x))); }
HWY_INLINE Floats silu(Floats x) { return x / (all(1) + exp_of(hn::Neg(x))); }

HWY_INLINE Floats gelu_tanh(Floats x) {
  return x /
         (all(1) + exp_of(x * hn::MulAdd(x * x, all(-ops::kGeluCubic), all(-ops::kGeluLinear))));
}

// erfc(|x|) to within 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun.
HWY_INLINE Floats erfc_of_magnitude(Floats x) {
  const Floats t = all(1) / hn::MulAdd(hn::Abs(x), all(0.3275911F), all(1));
  Floats series = hn::MulAdd(t, all(1.061405429F), all(-1.453152027F));
  series = hn::MulAdd(series, t, all(1.421413741F));
  series = hn::MulAdd(series, t, all(-0.284496736F));
  series = hn::MulAdd(series, t, all(0.254829592F));
  return series * t * exp_of_negative(hn::Neg(x * x));
}

HWY_INLINE Floats gelu(Floats x) {
  const Floats tail = erfc_of_magnitude(x * all(ops::kSqrtHalf)) * all(0.5F);
  return x * hn::IfThenElse(x < all(0), tail, all(1) - tail);
}

// Loads and stores whole vectors, or the part of one at the end.
template <bool Partial>
struct Span {
  HWY_INLINE Floats load(const float* x, float filler = 0) const {
    return Partial ? hn::LoadNOr(all(filler), kTag, x + first, length) : hn::LoadU(kTag, x + first);
  }
  HWY_INLINE void store(Floats values, float* y) const {
    Partial ? hn::StoreN(values, kTag, y + first, length) : hn::StoreU(values, kTag, y + first);
  }

  Count first;
  Count length;
};

template <class Visit>
HWY_INLINE void each_vector(Count count, const Visit& visit) {
  Count i = 0;
  for (; i + kLanes <= count; i += kLanes) visit(Span<false>{i, kLanes});
  if (i < count) visit(Span<true>{i, count - i});
}

template <Floats (*Op)(Floats)>
void map_one(const float* x, float* y, Count count) {
  each_vector(count, [=](auto span) HWY_ATTR { span.store(Op(span.load(x)), y); });
}

template <Floats (*Op)(Floats, Floats)>
void map_two(const float* a, const float* b, float* y, Count count) {
  each_vector(count, [=](auto span) HWY_ATTR { span.store(Op(span.load(a), span.load(b)), y); });
}

// Four chains hide each step's latency. `term` gives the neutral element past the end.
template <Floats (*Op)(Floats, Floats), class Term>
HWY_INLINE Floats fold_vectors(Count count, float neutral, const Term& term) {
  Floats first = all(neutral);
  Floats second = first;
  Floats third = first;
  Floats fourth = first;
  Count i = 0;
  for (; i + (4 * kLanes) <= count; i += 4 * kLanes) {
    first = Op(first, term(Span<false>{i, kLanes}));
    second = Op(second, term(Span<false>{i + kLanes, kLanes}));
    third = Op(third, term(Span<false>{i + (2 * kLanes), kLanes}));
    fourth = Op(fourth, term(Span<false>{i + (3 * kLanes), kLanes}));
  }
  for (; i + kLanes <= count; i += kLanes) first = Op(first, term(Span<false>{i, kLanes}));
  if (i < count) second = Op(second, term(Span<true>{i, count - i}));
  return Op(Op(first, second), Op(third, fourth));
}

template <class Term>
HWY_INLINE float sum_of(Count count, const Term& term) {
  return hn::ReduceSum(kTag, fold_vectors<plus>(count, 0, term));
}

float sum(const float* x, Count count) {
  return sum_of(count, [=](auto span) HWY_ATTR { return span.load(x); });
}

template <bool Largest>
float extreme(const float* x, Count count) {
  constexpr float kNeutral = Largest ? -INFINITY : INFINITY;
  const Floats best = fold_vectors<Largest ? larger : smaller>(
      count, kNeutral, [=](auto span) HWY_ATTR { return span.load(x, kNeutral); });
  if (!hn::AllFalse(kTag, hn::IsNaN(best))) return NAN;
  return Largest ? hn::ReduceMax(kTag, best) : hn::ReduceMin(kTag, best);
}

bool softmax(const float* x, bool logarithm, float* y, Count count) {
  const float top = extreme<true>(x, count);
  const Floats shift = all(top);
  // A NaN or an infinity is in `top`, which spoils the whole result below.
  const float total = sum_of(count, [=](auto span) HWY_ATTR {
    const Floats power = exp_of_negative(span.load(x, -INFINITY) - shift);
    if (!logarithm) span.store(power, y);
    return power;
  });
  const Floats finish = all(!std::isfinite(top) ? NAN : logarithm ? std::log(total) : 1 / total);
  if (logarithm) {
    each_vector(count, [=](auto span) HWY_ATTR { span.store(span.load(x) - shift - finish, y); });
  } else {
    each_vector(count, [=](auto span) HWY_ATTR { span.store(span.load(y) * finish, y); });
  }
  return top != -INFINITY;
}

void normalize(const float* x, const float* weight, const float* bias, bool centre, float epsilon,
               float* y, Count count) {
  const float mean = centre ? sum(x, count) / float(count) : 0;
  const float squares = sum_of(count, [=](auto span) HWY_ATTR {
    const Floats distance = span.load(x, mean) - all(mean);
    return distance * distance;
  });
  const Floats scale = all(1 / std::sqrt((squares / float(count)) + epsilon));
  each_vector(count, [=](auto span) HWY_ATTR {
    const Floats normal = (span.load(x) - all(mean)) * scale;
    span.store(hn::MulAdd(normal, weight != nullptr ? span.load(weight) : all(1),
                          bias != nullptr ? span.load(bias) : all(0)),
               y);
  });
}

// Loads T as the floats of D: a whole vector, or `length` lanes and then zeros.
template <class D, class T>
HWY_INLINE hn::Vec<D> load_as(D tag, const T* from, Count length) {
  const hn::Rebind<T, D> narrow_tag;
  const auto loaded = length >= Count(hn::MaxLanes(tag)) ? hn::LoadU(narrow_tag, from)
                                                         : hn::LoadN(narrow_tag, from, length);
  if constexpr (sizeof(T) == 2) {
    return hn::PromoteTo(tag, loaded);
  } else {
    return loaded;
  }
}

void widen(const void* x, DType dtype, float* y, Count count) {
  // Without F16C, Highway's float16 has no infinity or NaN.
  if (HWY_ARCH_X86 && kLanes < 8 && dtype == DType::kF16) {
    std::transform(static_cast<const std::uint16_t*>(x),
                   static_cast<const std::uint16_t*>(x) + count, y, decode_f16);
    return;
  }
  each_vector(count, [=](auto span) HWY_ATTR {
    span.store(
        dtype == DType::kF16
            ? load_as(kTag, static_cast<const hwy::float16_t*>(x) + span.first, span.length)
            : load_as(kTag, static_cast<const hwy::bfloat16_t*>(x) + span.first, span.length),
        y);
  });
}

void narrow(const float* x, void* y, DType dtype, Count count) {
  if (HWY_ARCH_X86 && kLanes < 8 && dtype == DType::kF16) {
    std::transform(x, x + count, static_cast<std::uint16_t*>(y), encode_f16);
    return;
  }
  const auto convert = [=]<class T>(T* to) HWY_ATTR {
    const hn::Rebind<T, decltype(kTag)> tag;
    each_vector(count, [=](auto span) HWY_ATTR {
      hn::StoreN(hn::DemoteTo(tag, span.load(x)), tag, to + span.first, span.length);
    });
  };
  dtype == DType::kF16 ? convert(static_cast<hwy::float16_t*>(y))
                       : convert(static_cast<hwy::bfloat16_t*>(y));
}

// Both forms of product read several runs of b side by side, which keeps the memory busy.
template <class T>
struct Multiplier {
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
  static constexpr hn::ScalableTag<Real> kReals{};
  static constexpr Count kWidth = hn::MaxLanes(kReals);
  static constexpr Count kRuns = 8;

  // Adds `Runs` rows of b, each times its factor, to a row of y.
  template <Count Runs>
  HWY_INLINE static void add_rows(const Real* factors, const T* b, Count b_stride, Real* y,
                                  Count columns) {
    std::array<Real, Runs> own{};
    std::copy_n(factors, Runs, own.begin());
    const auto step = [&](Count i, Count length) HWY_ATTR {
      auto total = load_as(kReals, y + i, length);
#pragma GCC unroll 8
      for (Count run = 0; run < Runs; ++run)
        total = hn::MulAdd(hn::Set(kReals, own[run]),
                           load_as(kReals, b + (run * b_stride) + i, length), total);
      return total;
    };
    Count i = 0;
    for (; i + kWidth <= columns; i += kWidth) hn::StoreU(step(i, kWidth), kReals, y + i);
    if (i < columns) hn::StoreN(step(i, columns - i), kReals, y + i, columns - i);
  }

  // Sets `Runs` elements of y, each to a's dot product with a column of b.
  template <Count Runs>
  HWY_INLINE static void dot_columns(const Real* a, const T* b, Count b_stride, Real* y,
                                     Count depth) {
    hn::Vec<decltype(kReals)> totals[Runs];
    for (auto& total : totals) total = hn::Zero(kReals);
    const auto step = [&](Count i, Count length) HWY_ATTR {
      const auto left = load_as(kReals, a + i, length);
#pragma GCC unroll 8
      for (Count run = 0; run < Runs; ++run)
        totals[run] =
            hn::MulAdd(left, load_as(kReals, b + (run * b_stride) + i, length), totals[run]);
    };
    Count i = 0;
    for (; i + kWidth <= depth; i += kWidth) step(i, kWidth);
    if (i < depth) step(i, depth - i);
#pragma GCC unroll 8
    for (Count run = 0; run < Runs; ++run) y[run] = hn::ReduceSum(kReals, totals[run]);
  }

  // With many rows, a tile of y stays in registers while a strip of b is read from the first cache.
  static constexpr Count kTileRows = 6;
  static constexpr Count kTileVectors = HWY_REGISTERS >= 32 ? 4 : 2;
  static constexpr Count kTileColumns = kTileVectors * kWidth;
  static constexpr Count kStripDepth = 128;

  static void add_tile(const Product& p, const Real* strip, Count row, Count column, Count k,
                       Count depth) {
    const Real* a[kTileRows];
    hn::Vec<decltype(kReals)> totals[kTileRows][kTileVectors];
#pragma GCC unroll 8
    for (Count i = 0; i < kTileRows; ++i) {
      // Rows past the end repeat the last one, and are not stored.
      a[i] = static_cast<const Real*>(p.a) + (std::min(row + i, p.rows - 1) * p.a_stride) + k;
#pragma GCC unroll 4
      for (auto& total : totals[i]) total = hn::Zero(kReals);
    }
    for (Count d = 0; d < depth; ++d, strip += kTileColumns) {
#pragma GCC unroll 8
      for (Count i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
        for (Count v = 0; v < kTileVectors; ++v) {
          totals[i][v] = hn::MulAdd(hn::Set(kReals, a[i][d]),
                                    hn::Load(kReals, strip + (v * kWidth)), totals[i][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (Count i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
      for (Count v = 0; v < kTileVectors; ++v) {
        const Count length = p.columns - column - (v * kWidth);
        if (row + i >= p.rows || length <= 0) continue;
        Real* const y = static_cast<Real*>(p.y) + ((row + i) * p.y_stride) + column + (v * kWidth);
        const auto total = k == 0 ? totals[i][v] : totals[i][v] + load_as(kReals, y, length);
        length >= kWidth ? hn::StoreU(total, kReals, y) : hn::StoreN(total, kReals, y, length);
      }
    }
  }

  static void by_tiles(const Product& p) {
    HWY_ALIGN Real strip[kStripDepth * kTileColumns];
    for (Count k = 0; k < p.depth; k += kStripDepth) {
      const Count depth = std::min(kStripDepth, p.depth - k);
      for (Count column = 0; column < p.columns; column += kTileColumns) {
        for (Count d = 0; d < depth; ++d) {
          const T* const from = static_cast<const T*>(p.b) + ((k + d) * p.b_stride) + column;
          for (Count i = 0; i < kTileColumns; i += kWidth) {
            const Count length = p.columns - column - i;
            hn::Store(length > 0 ? load_as(kReals, from + i, length) : hn::Zero(kReals), kReals,
                      &strip[(d * kTileColumns) + i]);
          }
        }
        for (Count row = 0; row < p.rows; row += kTileRows)
          add_tile(p, strip, row, column, k, depth);
      }
    }
  }

  static void by_rows(const Product& p) {
    if (p.rows > 4) return by_tiles(p);
    for (Count row = 0; row < p.rows; ++row)
      std::fill_n(static_cast<Real*>(p.y) + (row * p.y_stride), p.columns, 0);
    for (Count k = 0; k < p.depth; k += k + kRuns <= p.depth ? kRuns : 1) {
      for (Count row = 0; row < p.rows; ++row) {
        (k + kRuns <= p.depth
             ? add_rows<kRuns>
             : add_rows<1>)(static_cast<const Real*>(p.a) + (row * p.a_stride) + k,
                            static_cast<const T*>(p.b) + (k * p.b_stride), p.b_stride,
                            static_cast<Real*>(p.y) + (row * p.y_stride), p.columns);
      }
    }
  }

  static void by_columns(const Product& p) {
    for (Count n = 0; n < p.columns; n += n + kRuns <= p.columns ? kRuns : 1) {
      for (Count row = 0; row < p.rows; ++row) {
        (n + kRuns <= p.columns
             ? dot_columns<kRuns>
             : dot_columns<1>)(static_cast<const Real*>(p.a) + (row * p.a_stride),
                               static_cast<const T*>(p.b) + (n * p.b_stride), p.b_stride,
                               static_cast<Real*>(p.y) + (row * p.y_stride) + n, p.depth);
      }
    }
  }

  static Simd::Multiply choose(bool consecutive_rows) {
    return consecutive_rows ? by_rows : by_columns;
  }
};

Simd::Multiply multiply(DType dtype, bool consecutive_rows) {
  if (dtype == DType::kF16) return Multiplier<hwy::float16_t>::choose(consecutive_rows);
  if (dtype == DType::kBF16) return Multiplier<hwy::bfloat16_t>::choose(consecutive_rows);
  if (dtype == DType::kF32) return Multiplier<float>::choose(consecutive_rows);
  return Multiplier<double>::choose(consecutive_rows);
}

template <class Function>
Function named(std::string_view op,
               std::initializer_list<std::pair<std::string_view, Function>> table) {
  for (const auto& [name, function] : table) {
    if (name == op) return function;
  }
  return nullptr;
}

Simd::Unary unary(std::string_view op) {
  return named<Simd::Unary>(op, {{"neg", map_one<negated>},
                                 {"abs", map_one<magnitude>},
                                 {"relu", map_one<relu>},
                                 {"sqrt", map_one<root>},
                                 {"rsqrt", map_one<inverse_root>},
                                 {"reciprocal", map_one<inverse>},
                                 {"exp", map_one<exp_of>},
                                 {"log", map_one<log_of>},
                                 {"tanh", map_one<tanh_of>},
                                 {"sigmoid", map_one<sigmoid>},
                                 {"silu", map_one<silu>},
                                 {"gelu", map_one<gelu>},
                                 {"gelu_tanh", map_one<gelu_tanh>}});
}

Simd::Binary binary(std::string_view op) {
  return named<Simd::Binary>(op, {{"add", map_two<plus>},
                                  {"subtract", map_two<minus>},
                                  {"multiply", map_two<times>},
                                  {"divide", map_two<over>},
                                  {"maximum", map_two<larger>},
                                  {"minimum", map_two<smaller>}});
}

Simd::Fold fold(std::string_view op) {
  return named<Simd::Fold>(op, {{"sum", sum}, {"max", extreme<true>}, {"min", extreme<false>}});
}

Simd make_simd() { return {unary, binary, fold, widen, narrow, softmax, normalize, multiply}; }

}  // namespace
}  // namespace teletensor::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace teletensor::cpu {

HWY_EXPORT(make_simd);

const Simd& Simd::get() {
  static const Simd kBest = HWY_DYNAMIC_DISPATCH(make_simd)();
  return kBest;
}

}  // namespace teletensor::cpu
#endif
