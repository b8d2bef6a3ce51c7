#include "shared/backends/cpu/packed_simd.h"

#include <bit>

#include "shared/backends/cpu/targets.h"
#include "shared/ops/core/packed.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shared/backends/cpu/packed_simd.cpp"
#include <hwy/foreach_target.h>
// This comes after it.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace teletensor::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Count = PackedSimd::Count;
using Tag = hn::CappedTag<float, 16>;
constexpr Tag kTag;
constexpr hn::RebindToSigned<Tag> kInts;
constexpr Count kLanes = hn::MaxLanes(kTag);
using Floats = hn::Vec<Tag>;
using Ints = hn::Vec<decltype(kInts)>;

// The table stays in registers where one or two of them hold it.
HWY_INLINE Floats levels_of(Ints codes) {
  const float* const table = ops::kNf4Levels.data();
#if HWY_MAX_BYTES >= 64
  return hn::TableLookupLanes(hn::LoadU(kTag, table), hn::IndicesFromVec(kTag, codes));
#elif HWY_MAX_BYTES == 32
  return hn::TwoTablesLookupLanes(kTag, hn::LoadU(kTag, table), hn::LoadU(kTag, table + 8),
                                  hn::IndicesFromVec(kTag, codes));
#else
  return hn::GatherIndex(kTag, table, codes);
#endif
}

HWY_INLINE Ints low_nibbles(Ints words) { return hn::And(words, hn::Set(kInts, 15)); }

HWY_INLINE Ints load_bytes(const std::uint8_t* bytes) {
  return hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<std::uint8_t, Tag>(), bytes));
}

// Calls `visit(i, scale)` for each span of codes within a block, which starts at the run's byte i.
template <Count kSpan, class Visit>
HWY_INLINE void each_span(const PackedSimd::Nf4Run& run, const Visit& visit) {
  const int shift = std::countr_zero(std::uint64_t(run.block));
  for (Count i = 0; i < run.count; i += kSpan)
    visit(i >> 1, hn::Set(kTag, run.absmax[(run.first + i) >> shift]));
}

void nf4_unpack(const PackedSimd::Nf4Run& run, float* y) {
  const std::uint8_t* const codes = run.codes + (run.first / 2);
  each_span<2 * kLanes>(run, [&](Count i, Floats scale) HWY_ATTR {
    const Ints bytes = load_bytes(codes + i);
    hn::StoreInterleaved2(hn::Mul(levels_of(hn::ShiftRight<4>(bytes)), scale),
                          hn::Mul(levels_of(low_nibbles(bytes)), scale), kTag, y + (2 * i));
  });
}

template <Count kSpan>
float nf4_dot_by(const PackedSimd::Nf4Run& run, const float* even, const float* odd) {
  const std::uint8_t* const codes = run.codes + (run.first / 2);
  Floats total = hn::Zero(kTag);
  each_span<kSpan>(run, [&](Count first, Floats scale) HWY_ATTR {
    Floats sum = hn::Zero(kTag);
#pragma GCC unroll 8
    for (Count lane = 0; lane < kSpan / 2; lane += kLanes) {
      const Count i = first + lane;
      const Ints bytes = load_bytes(codes + i);
      sum = hn::MulAdd(levels_of(hn::ShiftRight<4>(bytes)), hn::LoadU(kTag, even + i), sum);
      sum = hn::MulAdd(levels_of(low_nibbles(bytes)), hn::LoadU(kTag, odd + i), sum);
    }
    total = hn::MulAdd(sum, scale, total);
  });
  return hn::ReduceSum(kTag, total);
}

float nf4_dot(const PackedSimd::Nf4Run& run, const float* even, const float* odd) {
  constexpr Count kStep = PackedSimd::kNf4Step;
  return (run.block | run.first | run.count) % (2 * kStep) == 0
             ? nf4_dot_by<2 * kStep>(run, even, odd)
             : nf4_dot_by<kStep>(run, even, odd);
}

void awq_unpack(const PackedSimd::AwqGroup& group, Count row, float* y) {
  const hn::CappedTag<float, 8> floats;
  const hn::RebindToSigned<decltype(floats)> ints;
  std::int32_t shifts[8];
  for (int column = 0; column < 8; ++column) shifts[column] = ops::awq_shift(column);
  const std::uint32_t* const weights = group.weights + (row * group.stride);
  const auto mask = hn::Set(ints, 15);
  for (Count i = 0; i < 8 * group.words; i += hn::MaxLanes(floats)) {
    const auto by = hn::LoadU(ints, shifts + (i % 8));
    const auto codes = hn::And(hn::Shr(hn::Set(ints, std::int32_t(weights[i / 8])), by), mask);
    const auto zeros = hn::And(hn::Shr(hn::Set(ints, std::int32_t(group.zeros[i / 8])), by), mask);
    const auto steps = hn::ConvertTo(floats, hn::Sub(codes, zeros));
    hn::StoreU(hn::Mul(steps, hn::LoadU(floats, group.scales + i)), floats, y + i);
  }
}

HWY_INLINE Ints load_words(const std::uint32_t* words, Count count) {
  const auto* const from = reinterpret_cast<const std::int32_t*>(words);
  return count >= kLanes ? hn::LoadU(kInts, from) : hn::LoadN(kInts, from, count);
}

HWY_INLINE Floats column_of(Ints words, int column) {
  return hn::ConvertTo(kTag, low_nibbles(hn::ShiftRightSame(words, ops::awq_shift(column))));
}

// A vector of words gives a vector for each of a word's columns, so no lane moves until the end.
// The zeros come off then too, as their product with the sum of x.
void awq_add_product(const PackedSimd::AwqGroup& group, const float* x, float* y) {
  float x_total = 0;
  for (Count row = 0; row < group.rows; ++row) x_total += x[row];
  for (Count word = 0; word < group.words; word += kLanes) {
    const Count count = std::min(kLanes, group.words - word);
    Floats sums[8];
    for (Floats& sum : sums) sum = hn::Zero(kTag);
    const std::uint32_t* weights = group.weights + word;
    for (Count row = 0; row < group.rows; ++row, weights += group.stride) {
      // The processor doesn't foresee reads that go down a column.
      if (word + (3 * PackedSimd::kAwqWords) <= group.words)
        hwy::Prefetch(weights + (2 * PackedSimd::kAwqWords));
      const Ints words = load_words(weights, count);
      const Floats factor = hn::Set(kTag, x[row]);
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column)
        sums[column] = hn::MulAdd(column_of(words, column), factor, sums[column]);
    }
    const Ints zeros = load_words(group.zeros + word, count);
    HWY_ALIGN float by_column[8][kLanes];
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) {
      hn::Store(hn::NegMulAdd(column_of(zeros, column), hn::Set(kTag, x_total), sums[column]), kTag,
                by_column[column]);
    }
    for (Count i = 0; i < 8 * count; ++i)
      y[(8 * word) + i] += by_column[i & 7][i >> 3] * group.scales[(8 * word) + i];
  }
}

PackedSimd make_packed_simd() { return {nf4_unpack, nf4_dot, awq_unpack, awq_add_product}; }

}  // namespace
}  // namespace teletensor::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace teletensor::cpu {

HWY_EXPORT(make_packed_simd);

const PackedSimd& PackedSimd::get() {
  static const PackedSimd kBest = HWY_DYNAMIC_DISPATCH(make_packed_simd)();
  return kBest;
}

}  // namespace teletensor::cpu
#endif
