// This decides how work is spread over a GPU's threads. It is all arithmetic, in 64 bits, and needs
// no GPU.
#pragma once

#include <algorithm>
#include <optional>

#include "shared/kernels/walk.h"

namespace teletensor::gpu {

using kernels::Index;
using kernels::Offsets;
using kernels::Walk;

inline constexpr int kBlock = 256;

// Each item goes to a team: one thread, a warp or a block. A team takes every `stride`-th item.
struct Grid {
  static constexpr Index kMaxBlocks = 1 << 16;

  // There must be items: a GPU refuses an empty grid.
  Grid(Index item_count, int team_size)
      : items(item_count),
        team(team_size),
        blocks(unsigned(std::min(divide_up(items, kBlock / team), kMaxBlocks))),
        stride(Index{blocks} * (kBlock / team)) {}

  TT_HOST_DEVICE Index first(unsigned block, unsigned thread) const {
    return ((block * kBlock) + thread) / team;
  }

  Index items;
  int team;
  unsigned blocks;
  Index stride;
};

// Enough to keep the largest GPUs busy.
inline constexpr Index kManyThreads = 1 << 17;

// The team for each of many fibers. `adjacent` says that a fiber's elements lie side by side.
// Otherwise those of neighbouring fibers probably do, and single threads read them together.
inline int team_for(Index fibers, Index length, bool adjacent, int warp_size) {
  if (length < warp_size / 2 || (!adjacent && fibers >= kManyThreads / 16)) return 1;
  return length < 4 * kBlock ? warp_size : kBlock;
}

// A few long fibers would leave the GPU idle, so they are cut into parts of `span` elements. None
// is empty.
struct FiberParts {
  static constexpr Index kMaxParts = 1024;

  FiberParts(Index fibers, Index length, bool adjacent, int warp_size)
      : team(!adjacent && fibers >= warp_size ? 1 : team_for(fibers, length, adjacent, warp_size)) {
    const Index wanted = std::min({kManyThreads / team / fibers, length / team / 8, kMaxParts});
    span = divide_up(length, std::max<Index>(wanted, 1));
    count = divide_up(length, span);
  }

  int team;
  Index span = 0;
  Index count = 0;
};

// The same points, `width` at a time along the last axis. In each tensor a pack is then either
// one element, or adjacent ones at a multiple of `width`; in the first it is the latter. Only a
// walk of one axis may have points left over, and those are left out.
template <int N>
std::optional<Walk<N>> in_packs(Walk<N> walk, Index width) {
  const int last = walk.rank - 1;
  if (walk.step()[0] != 1 || (last > 0 && walk.sizes[last] % width != 0)) return std::nullopt;
  for (int i = 0; i < N; ++i) {
    Index& step = walk.steps[last].values[i];
    if (step != 0 && step != 1) return std::nullopt;
    for (int axis = 0; axis < last; ++axis) {
      if (step == 1 && walk.steps[axis][i] % width != 0) return std::nullopt;
    }
    step *= width;
  }
  walk.sizes[last] /= width;
  walk.count /= width;
  return walk;
}

inline bool is_aligned(const void* address, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

}  // namespace teletensor::gpu
