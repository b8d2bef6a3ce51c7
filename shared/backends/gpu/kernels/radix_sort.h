// This is the one sort that the backend needs from CUB or hipCUB.
#pragma once

#include "shared/backends/gpu/run.h"

namespace teletensor::gpu {

struct Pairs {
  static Pairs in_scratch(Index count, Run& run) {
    if (!has_full_graphs()) run.keep_out_of_graphs();  // A long sort fills its scratch.
    return {count, run.scratch_for<std::uint64_t>(count), run.scratch_for<Index>(count),
            run.scratch_for<std::uint64_t>(count), run.scratch_for<Index>(count)};
  }

  Index count;
  std::uint64_t* keys;
  Index* values;
  std::uint64_t* spare_keys;
  Index* spare_values;
};

// Stable, by the keys' low bits. The result may be in the spare arrays, which then change places.
void radix_sort(Pairs& pairs, int key_bits, Run& run);

}  // namespace teletensor::gpu
