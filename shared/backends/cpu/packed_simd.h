// These are Highway loops over NF4 and AWQ codes.
#pragma once

#include <cstdint>

namespace teletensor::cpu {

struct PackedSimd {
  using Count = std::int64_t;

  // The NF4 loops take whole multiples of this many codes, from such an offset on. A block is one
  // too, and a power of two.
  static constexpr Count kNf4Step = 32;
  // Threads share out the columns of an AWQ weight in multiples of this many words, a cache line.
  static constexpr Count kAwqWords = 16;

  // `count` values from `first` on.
  struct Nf4Run {
    const std::uint8_t* codes;
    const float* absmax;
    Count block, first, count;
  };

  // One group's rows of words, for some of the columns.
  struct AwqGroup {
    const std::uint32_t* weights;
    Count stride, rows, words;
    const std::uint32_t* zeros;
    const float* scales;
  };

  // Rows of consecutive floats.
  template <class Float>
  struct Rows {
    Rows from(Count row, Count column) const { return {data + (row * stride) + column, stride}; }

    Float* data;
    Count stride;
  };

  // The best that this processor has and that Highway has not been told to leave out.
  static const PackedSimd& get();

  void (*nf4_unpack)(const Nf4Run& run, float* y);
  // Puts a row of x in the order that `nf4_multiply` takes it in. The two don't overlap.
  void (*nf4_arrange)(const float* x, float* arranged, Count count);
  // y[rows, outputs] = x times the transposed weight. The run is its first output's, and those of
  // the others follow.
  void (*nf4_multiply)(const Nf4Run& run, Count outputs, Rows<const float> x, Count rows,
                       Rows<float> y);
  // Of one of the group's rows.
  void (*awq_unpack)(const AwqGroup& group, Count row, float* y);
  // y += x times the group.
  void (*awq_add_product)(const AwqGroup& group, Rows<const float> x, Count rows, Rows<float> y);
};

}  // namespace teletensor::cpu
