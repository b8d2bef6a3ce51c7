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
using Inputs = PackedSimd::Rows<const float>;
using Outputs = PackedSimd::Rows<float>;

// A product decodes each code once for up to this many rows.
constexpr Count kMostRows = 4;
// The floats that a loop comes back to. They take half of the smallest first cache.
constexpr Count kCachedFloats = 4096;

// Calls `use(first, count)` for a few rows at a time, with the count as a type.
template <class Use>
HWY_INLINE void each_few_rows(Count rows, const Use& use) {
  Count first = 0;
  for (; rows - first >= kMostRows; first += kMostRows)
    use(first, std::integral_constant<Count, kMostRows>());
  if (rows - first == 3) use(first, std::integral_constant<Count, 3>());
  if (rows - first == 2) use(first, std::integral_constant<Count, 2>());
  if (rows - first == 1) use(first, std::integral_constant<Count, 1>());
}

// The address may lie past the end of its array, so it is worked out as a number.
HWY_INLINE void prefetch(const void* base, Count offset_bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  hwy::Prefetch(reinterpret_cast<const char*>(std::uintptr_t(base) + offset_bytes));
}

HWY_INLINE Ints low_nibbles(Ints words) { return hn::And(words, hn::Set(kInts, 15)); }

constexpr Count kStep = PackedSimd::kNf4Step;

// `each_level` calls `use(i, levels)` with the levels of one step's codes, a vector at a time. They
// come in the order of `nf4_arrange`, from its element i on.
#if HWY_TARGET == HWY_AVX2

// No AVX2 register holds 16 floats, and a lookup in two of them takes twice as long as this on
// AMD's processors. One does hold a byte of each level. So four lookups give the bytes of 32
// levels, and interleaving those gives the very same floats.
constexpr auto kLevelBytes = [] {
  std::array<std::array<std::uint8_t, 16>, 4> bytes{};
  for (std::size_t code = 0; code < 16; ++code) {
    for (std::size_t i = 0; i < 4; ++i)
      bytes[i][code] = std::uint8_t(std::bit_cast<std::uint32_t>(ops::kNf4Levels[code]) >> (8 * i));
  }
  return bytes;
}();

template <class Use>
HWY_INLINE void each_level(const std::uint8_t* step, const Use& use) {
  const hn::Repartition<std::uint8_t, Tag> bytes;
  const hn::Repartition<std::uint16_t, Tag> halves;
  const hn::Repartition<std::uint32_t, Tag> words;
  // The lower half of a register takes the high nibbles, and the upper half the low ones.
  const auto shifts = hn::ConcatUpperLower(words, hn::Zero(words), hn::Set(words, 4));
  const auto both = hn::Shr(hn::BitCast(words, hn::LoadDup128(bytes, step)), shifts);
  const auto codes = hn::And(hn::BitCast(bytes, both), hn::Set(bytes, 15));
  const auto byte = [&](int i) HWY_ATTR {
    return hn::TableLookupBytes(hn::LoadDup128(bytes, kLevelBytes[i].data()), codes);
  };
  const auto use_halves = [&](Count i, auto low, auto high) HWY_ATTR {
    use(i, hn::BitCast(kTag, hn::ZipLower(words, low, high)));
    use(i + kLanes, hn::BitCast(kTag, hn::ZipUpper(words, low, high)));
  };
  use_halves(0, hn::ZipLower(halves, byte(0), byte(1)), hn::ZipLower(halves, byte(2), byte(3)));
  use_halves(2 * kLanes, hn::ZipUpper(halves, byte(0), byte(1)),
             hn::ZipUpper(halves, byte(2), byte(3)));
}

constexpr hn::Half<Tag> kNibbleTag;

#else

HWY_INLINE Floats levels_of(Ints codes) {
  const float* const table = ops::kNf4Levels.data();
#if HWY_MAX_BYTES >= 64
  return hn::TableLookupLanes(hn::LoadU(kTag, table), hn::IndicesFromVec(kTag, codes));
#else
  return hn::GatherIndex(kTag, table, codes);
#endif
}

template <class Use>
HWY_INLINE void each_level(const std::uint8_t* step, const Use& use) {
#pragma GCC unroll 4
  for (Count i = 0; i < kStep; i += 2 * kLanes) {
    const Ints bytes =
        hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<std::uint8_t, Tag>(), step + (i / 2)));
    use(i, levels_of(hn::ShiftRight<4>(bytes)));
    use(i + kLanes, levels_of(low_nibbles(bytes)));
  }
}

constexpr Tag kNibbleTag;

#endif

// A vector of this kind of even elements, which high nibbles stand for, and then one of odd ones.
constexpr Count kNibbleLanes = hn::MaxLanes(kNibbleTag);

void nf4_arrange(const float* x, float* arranged, Count count) {
  for (Count i = 0; i < count; i += 2 * kNibbleLanes) {
    hn::Vec<decltype(kNibbleTag)> even, odd;
    hn::LoadInterleaved2(kNibbleTag, x + i, even, odd);
    hn::StoreU(even, kNibbleTag, arranged + i);
    hn::StoreU(odd, kNibbleTag, arranged + i + kNibbleLanes);
  }
}

// Calls `visit(i, codes, scale)` for each span within a block, which starts at the run's value i.
template <Count kSpan, class Visit>
HWY_INLINE void each_span(const PackedSimd::Nf4Run& run, const Visit& visit) {
  const int shift = std::countr_zero(std::uint64_t(run.block));
  const std::uint8_t* codes = run.codes + (run.first / 2);
  for (Count i = 0; i < run.count; i += kSpan, codes += kSpan / 2)
    visit(i, codes, hn::Set(kTag, run.absmax[(run.first + i) >> shift]));
}

void nf4_unpack(const PackedSimd::Nf4Run& run, float* y) {
  each_span<kStep>(run, [&](Count first, const std::uint8_t* codes, Floats scale) HWY_ATTR {
    [[maybe_unused]] Floats even = hn::Zero(kTag);
    each_level(codes, [&](Count i, Floats levels) HWY_ATTR {
      const Floats values = hn::Mul(levels, scale);
#if HWY_TARGET == HWY_AVX2
      hn::StoreInterleaved2(hn::LowerHalf(values), hn::UpperHalf(kNibbleTag, values), kNibbleTag,
                            y + first + i);
#else
      if (i % (2 * kLanes) != 0) hn::StoreInterleaved2(even, values, kTag, y + first + i - kLanes);
      even = values;
#endif
    });
  });
}

// Adds the run's products with each row of x to that row's vector in `totals`.
template <Count kRows, Count kSpan>
HWY_INLINE void nf4_add_products(const PackedSimd::Nf4Run& run, Inputs x, Count ahead_bytes,
                                 Floats* totals) {
  // A lone row has several sums, so that each product need not wait for the last.
  constexpr Count kSums = kRows == 1 ? std::min<Count>(4, kSpan / kLanes) : 1;
  Floats total[kRows];
  std::copy_n(totals, kRows, total);
  each_span<kSpan>(run, [&](Count first, const std::uint8_t* codes, Floats scale) HWY_ATTR {
    prefetch(codes, ahead_bytes);
    Floats sums[kRows][kSums];
#pragma GCC unroll 2
    for (Count step = 0; step < kSpan; step += kStep) {
      each_level(codes + (step / 2), [&](Count i, Floats levels) HWY_ATTR {
#pragma GCC unroll 4
        for (Count row = 0; row < kRows; ++row) {
          const Floats inputs = hn::LoadU(kTag, x.from(row, first + step + i).data);
          const Count vector = (step + i) / kLanes;
          Floats& sum = sums[row][vector % kSums];
          sum = vector < kSums ? hn::Mul(levels, inputs) : hn::MulAdd(levels, inputs, sum);
        }
      });
    }
#pragma GCC unroll 4
    for (Count row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (Count i = 1; i < kSums; ++i) sums[row][0] = hn::Add(sums[row][0], sums[row][i]);
      total[row] = hn::MulAdd(sums[row][0], scale, total[row]);
    }
  });
  std::copy_n(total, kRows, totals);
}

constexpr Count kNf4Outputs = 8;

// Up to that many outputs take turns with a stretch of x, which stays in the first cache. The
// processor can't foresee reads in that order, so each asks for the next outputs' codes.
template <Count kRows, Count kSpan>
HWY_NOINLINE HWY_FLATTEN void nf4_multiply_few(const PackedSimd::Nf4Run& run, Count outputs,
                                               Inputs x, Outputs y) {
  constexpr Count kStretch = kCachedFloats / kRows / kSpan * kSpan;
  Floats totals[kNf4Outputs][kRows];
  for (auto& of_output : totals) std::fill_n(of_output, kRows, hn::Zero(kTag));
  for (Count k = 0; k < run.count; k += kStretch) {
    PackedSimd::Nf4Run part = run;
    part.first += k;
    part.count = std::min(kStretch, run.count - k);
    for (Count output = 0; output < outputs; ++output, part.first += run.count) {
      nf4_add_products<kRows, kSpan>(part, x.from(0, k), kNf4Outputs * run.count / 2,
                                     totals[output]);
    }
  }
  for (Count output = 0; output < outputs; ++output) {
    for (Count row = 0; row < kRows; ++row)
      *y.from(row, output).data = hn::ReduceSum(kTag, totals[output][row]);
  }
}

void nf4_multiply(const PackedSimd::Nf4Run& run, Count outputs, Inputs x, Count rows, Outputs y) {
  const bool has_long_spans = (run.block | run.first | run.count) % (2 * kStep) == 0;
  for (Count output = 0; output < outputs; output += kNf4Outputs) {
    PackedSimd::Nf4Run own = run;
    own.first += output * run.count;
    each_few_rows(rows, [&](Count row, auto few) HWY_ATTR {
      const auto multiply =
          has_long_spans ? nf4_multiply_few<few, 2 * kStep> : nf4_multiply_few<few, kStep>;
      multiply(own, std::min(kNf4Outputs, outputs - output), x.from(row, 0), y.from(row, output));
    });
  }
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

// A vector of words gives a vector for each of a word's columns, so no lane moves until a group's
// sums are complete.
template <Count kRows>
using AwqSums = Floats[kRows][8];

// How many of a weight's rows are read side by side. Their stride is often a power of two, and a
// first cache has room for only eight lines that lie so.
constexpr Count kAwqDepth = 8;

// Adds `depth` rows of `count` words, times x, to the sums. As many columns go at once as leave
// their sums in half of the registers.
template <Count kRows>
HWY_INLINE void awq_add_rows(const std::uint32_t* weights, Count stride, Count depth, Count count,
                             Inputs x, AwqSums<kRows>& sums) {
  constexpr Count kRegisters = HWY_MAX_BYTES >= 64 ? 32 : 16;
  constexpr int kColumns = std::min<int>(8, std::bit_floor(unsigned(kRegisters / 2 / kRows)));
#pragma GCC unroll 4
  for (int first = 0; first < 8; first += kColumns) {
    Floats own[kRows][kColumns];
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kColumns; ++i)
      own[i / kColumns][i % kColumns] = sums[i / kColumns][first + (i % kColumns)];
    for (Count k = 0; k < depth; ++k) {
      if (first == 0) prefetch(weights + (k * stride), 4 * kAwqDepth * stride);
      const Ints words = load_words(weights + (k * stride), count);
#pragma GCC unroll 8
      for (int column = 0; column < kColumns; ++column) {
        const Floats codes = column_of(words, first + column);
#pragma GCC unroll 4
        for (Count row = 0; row < kRows; ++row)
          own[row][column] =
              hn::MulAdd(codes, hn::Set(kTag, *x.from(row, k).data), own[row][column]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kColumns; ++i)
      sums[i / kColumns][first + (i % kColumns)] = own[i / kColumns][i % kColumns];
  }
}

// Scales one row's sums for `count` words, and adds them to y. The zeros come off here, as their
// product with the sum of x.
HWY_INLINE void awq_finish(const Floats* sums, Ints zeros, float x_total, const float* scales,
                           Count count, float* y) {
  const auto column = [&](int i) HWY_ATTR {
    return hn::NegMulAdd(column_of(zeros, i), hn::Set(kTag, x_total), sums[i]);
  };
  // The first four columns of each word, and the last four.
  HWY_ALIGN float halves[2][4 * kLanes];
  hn::StoreInterleaved4(column(0), column(1), column(2), column(3), kTag, halves[0]);
  hn::StoreInterleaved4(column(4), column(5), column(6), column(7), kTag, halves[1]);
  const hn::CappedTag<float, 4> four;
  for (Count word = 0; word < count; ++word) {
#pragma GCC unroll 8
    for (Count i = 0; i < 8; i += hn::MaxLanes(four)) {
      const Count at = (8 * word) + i;
      hn::StoreU(hn::MulAdd(hn::LoadU(four, &halves[i / 4][(4 * word) + (i % 4)]),
                            hn::LoadU(four, scales + at), hn::LoadU(four, y + at)),
                 four, y + at);
    }
  }
}

// It goes along a few of the weight's rows at a time, as they lie in memory, and keeps the sums in
// the first cache. Going down a column would keep them in registers, but wait for memory.
template <Count kRows>
HWY_NOINLINE HWY_FLATTEN void awq_add_few(const PackedSimd::AwqGroup& group, Inputs x, Outputs y) {
  constexpr Count kVectors = kCachedFloats / (kRows * 8 * kLanes);
  float x_totals[kRows] = {};
  for (Count k = 0; k < group.rows; ++k) {
    for (Count row = 0; row < kRows; ++row) x_totals[row] += *x.from(row, k).data;
  }
  const Count stride = group.stride;
  for (Count first = 0; first < group.words; first += kVectors * kLanes) {
    const Count words = std::min(kVectors * kLanes, group.words - first);
    const Count whole = words / kLanes;
    const Count rest = words % kLanes;
    AwqSums<kRows> sums[kVectors];
    hwy::ZeroBytes(sums, (whole + (rest > 0 ? 1 : 0)) * sizeof sums[0]);
    for (Count k = 0; k < group.rows; k += kAwqDepth) {
      const std::uint32_t* weights = group.weights + (k * stride) + first;
      const Count depth = std::min(kAwqDepth, group.rows - k);
      for (Count i = 0; i < whole; ++i, weights += kLanes)
        awq_add_rows<kRows>(weights, stride, depth, kLanes, x.from(0, k), sums[i]);
      if (rest > 0) awq_add_rows<kRows>(weights, stride, depth, rest, x.from(0, k), sums[whole]);
    }
    for (Count word = first; word < first + words; word += kLanes) {
      const Count count = std::min(kLanes, group.words - word);
      const Ints zeros = load_words(group.zeros + word, count);
      for (Count row = 0; row < kRows; ++row) {
        awq_finish(sums[(word - first) / kLanes][row], zeros, x_totals[row],
                   group.scales + (8 * word), count, y.from(row, 8 * word).data);
      }
    }
  }
}

void awq_add_product(const PackedSimd::AwqGroup& group, Inputs x, Count rows, Outputs y) {
  each_few_rows(rows, [&](Count row, auto few)
                          HWY_ATTR { awq_add_few<few>(group, x.from(row, 0), y.from(row, 0)); });
}

const PackedSimd* packed_simd() {
  static constexpr PackedSimd kLoops = {nf4_unpack, nf4_arrange, nf4_multiply, awq_unpack,
                                        awq_add_product};
  return &kLoops;
}

}  // namespace
}  // namespace teletensor::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace teletensor::cpu {

HWY_EXPORT(packed_simd);

const PackedSimd& PackedSimd::get() { return *HWY_DYNAMIC_DISPATCH(packed_simd)(); }

}  // namespace teletensor::cpu
#endif
