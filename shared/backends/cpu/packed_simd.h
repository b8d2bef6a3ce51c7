// These are Highway loops over NF4 and AWQ codes.
#pragma once

#include <cstdint>

namespace teletensor::cpu {

struct PackedSimd {
  using Count = std::int64_t;

  // The NF4 loops take whole multiples of this many codes, from such an offset on. A block is one
  // too, and a power of two.
  static constexpr Count kNf4Step = 32;
  // The AWQ product takes up to this many words of each row at a time.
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

  // The best for this processor.
  static const PackedSimd& get();

  void (*nf4_unpack)(const Nf4Run& run, float* y);
  // The run's even values meet `even`, and its odd ones `odd`.
  float (*nf4_dot)(const Nf4Run& run, const float* even, const float* odd);
  // Of one of the group's rows.
  void (*awq_unpack)(const AwqGroup& group, Count row, float* y);
  // y += x times the group.
  void (*awq_add_product)(const AwqGroup& group, const float* x, float* y);
};

}  // namespace teletensor::cpu
