// Storage ids cross the wire as differences from an earlier one in the same role; see `relative` in
// the schema. A program that keeps a tensor from each step shifts the next step's ids, but not
// their differences, so a compressor still finds the repeat.
#pragma once

#include "shared/ops/instruction.h"

namespace teletensor {

// Zigzag-coded. `last` becomes `id`.
inline std::uint64_t difference_from(StorageId& last, StorageId id) {
  const std::int64_t change = std::int64_t(id) - std::int64_t(last);
  last = id;
  return change >= 0 ? 2 * change : (-2 * change) - 1;
}

// The inverse. Any difference gives an id that is in range.
inline StorageId apply_difference(StorageId& last, std::uint64_t difference) {
  const std::uint64_t change = (difference / 2) ^ (0 - (difference % 2));
  return last = StorageId((std::uint64_t(last) + change) % kMaxStorages);
}

}  // namespace teletensor
