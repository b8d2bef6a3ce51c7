// This is splitMix64, from which the clients' generators derive a seed for each random op.
#pragma once

#include <cstdint>

namespace teletensor {

// What the generator's state grows by at each step.
inline constexpr std::uint64_t kSplitMixIncrement = 0x9e3779b97f4a7c15;

// The output for a state. It is a bijection in which every input bit affects every output bit.
constexpr std::uint64_t split_mix(std::uint64_t state) {
  state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
  state = (state ^ (state >> 27)) * 0x94d049bb133111eb;
  return state ^ (state >> 31);
}

}  // namespace teletensor
