// A strategy is a way to link n peers so that values flow up to a root, being reduced on the way,
// and down from it. For a tensor of S bytes:
//
//   strategy      hops each way   most that a peer sends in an all-reduce
//   Centralized   1               (n-1) S
//   Tree(k)       log_k n         (k+1) S
//   Ring          n-1             2 S (n-1)/n, since each peer is the root of one n-th
#pragma once

#include <span>

#include "shared/collective/roster.h"

namespace teletensor::collective {

// A peer's neighbours in one flow.
struct Family {
  Rank parent = kNoRank;
  std::vector<Rank> children;
};

enum class Flow : std::uint8_t { kUp, kDown };

// `self` and `root` are among `ranks`, and the strategy is not Auto.
Family family_of(Rank self, std::span<const Rank> ranks, Rank root, Strategy strategy, Flow flow);

// What Auto stands for among that many peers. A ring needs every peer to get the result.
Strategy resolve(Strategy strategy, std::size_t peers, std::uint64_t size_bytes, bool allow_ring);

}  // namespace teletensor::collective
