// What shared/backends/gpu/kernels/grid.cuh provides, as loops. Items run last first, and a team
// combines values in its threads' mixed order.
#pragma once

#include "shared/backends/gpu/plan/geometry.h"
#include "shared/backends/gpu/runtime/status.h"
#include "tests/gpu/simulator/machine.h"

#define TT_DEVICE

namespace teletensor::gpu {

class Team {
 public:
  explicit Team(int size) : size_(size) {}

  bool leads() const { return true; }

  template <class Visit>
  void each(Index count, const Visit& visit) const {
    while (count-- > 0) visit(count);
  }

  template <class T, class Load, class Combine>
  T reduce(Index count, const Load& load, Combine combine) const {
    simulator::require(count > 0, "a team reduces at least one value");
    T total{};
    for (Index rank = 0; rank < std::min<Index>(size_, count); ++rank) {
      T own = load(rank);
      for (Index i = rank + size_; i < count; i += size_) own = combine(own, T(load(i)));
      total = rank == 0 ? own : combine(total, own);
    }
    return total;
  }

  template <class T, class Load, class Combine, class Store>
  void scan(Index count, const Load& load, Combine combine, const Store& store) const {
    T total{};
    for (Index i = 0; i < count; ++i) {
      total = i == 0 ? load(i) : combine(total, load(i));
      store(i, total);
    }
  }

 private:
  int size_;
};

template <class Body>
void start_teams(cudaStream_t stream, const Grid& grid, const Body& body) {
  static_assert(std::is_trivially_copy_constructible_v<Body>);
  simulator::require(grid.team == 1 || grid.team == simulator::warp_size() || grid.team == kBlock,
                     "a team is a thread, a block, or a warp of this GPU's width");
  simulator::require(grid.blocks > 0, "a grid has blocks");
  check(simulator::enqueue(stream,
                           [grid, body] {
                             for (Index i = grid.items; i-- > 0;) body(Team(grid.team), i);
                           }),
        "launch a kernel");
}

template <int N, class Body>
void start_points(cudaStream_t stream, const Grid& grid, const Walk<N>& walk, const Body& body) {
  start_teams(stream, grid, [walk, body](const Team& /*team*/, Index i) { body(walk.at(i)); });
}

}  // namespace teletensor::gpu
