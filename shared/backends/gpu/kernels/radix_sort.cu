#ifdef TELETENSOR_HIP
#include "shared/backends/rocm/device_code.cuh"
#else
#include <cub/device/device_radix_sort.cuh>
#endif

#include "shared/backends/gpu/kernels/radix_sort.h"

namespace teletensor::gpu {

void radix_sort(Pairs& pairs, int key_bits, Run& run) {
  cub::DoubleBuffer<std::uint64_t> keys(pairs.keys, pairs.spare_keys);
  cub::DoubleBuffer<Index> values(pairs.values, pairs.spare_values);
  std::size_t scratch_bytes = 0;
  const auto sort = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, values, pairs.count, 0,
                                          key_bits, run.stream()),
          "sort");
  };
  forget_last_error();
  sort(nullptr);  // Only sizes the scratch.
  sort(run.scratch(std::max<std::size_t>(scratch_bytes, 1)));
  pairs = {pairs.count, keys.Current(), values.Current(), keys.Alternate(), values.Alternate()};
}

}  // namespace teletensor::gpu
