// CUB's and hipCUB's sort, by its definition.

#include <algorithm>
#include <numeric>

#include "shared/backends/gpu/kernels/radix_sort.h"
#include "tests/gpu/simulator/machine.h"

using namespace teletensor;
using simulator::enqueue;
using simulator::require;

void gpu::radix_sort(Pairs& pairs, int key_bits, Run& run) {
  require(key_bits > 0 && key_bits <= 64, "a key has 1 to 64 bits");
  // The real ones clear their counters so.
  check(cudaMemsetAsync(run.scratch(4), 0, 4, run.stream()), "sort");
  const auto sort = [pairs, mask = ~std::uint64_t{0} >> (64 - key_bits)] {
    Shape order(pairs.count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](Index i) { return pairs.keys[i] & mask; });
    for (Index i = 0; i < pairs.count; ++i) {
      pairs.spare_keys[i] = pairs.keys[order[i]];
      pairs.spare_values[i] = pairs.values[order[i]];
    }
  };
  check(enqueue(run.stream(), sort), "sort");
  pairs = {pairs.count, pairs.spare_keys, pairs.spare_values, pairs.keys, pairs.values};
}
