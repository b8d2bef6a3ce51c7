// This is the order in which a captured step draws a dataset's rows. It is a function of a seed and
// a place, so a replay needs no table of rows and no word from the client when an epoch ends.
// Checkpoints hold such places, so it must never change.
#pragma once

#include <bit>

#include "shared/base/split_mix.h"

namespace teletensor::server {

// The row at a place in an endless sequence of epochs, each a permutation of `count` rows. That is
// a Feistel network on the next power of four, which is repeated until it lands on a row.
constexpr std::uint64_t shuffled_row(std::uint64_t place, std::uint64_t count, std::uint64_t seed) {
  constexpr std::uint64_t kRounds = 8;
  const std::uint64_t key = split_mix(split_mix(seed) + (place / count));
  const unsigned half_bits = (std::bit_width(count | 15U) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;
  std::uint64_t row = place % count;
  do {
    for (std::uint64_t round = 1; round <= kRounds; ++round) {
      const std::uint64_t right = row & mask;
      const std::uint64_t noise = split_mix((key + (round * kSplitMixIncrement)) ^ right);
      row = (right << half_bits) | ((row >> half_bits) ^ (noise & mask));
    }
  } while (row >= count);
  return row;
}

}  // namespace teletensor::server
