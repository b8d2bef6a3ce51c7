// This is the launcher of shared/kernels/walk.h for a GPU. Files that include this are compiled by
// nvcc or hipcc.
#pragma once

#include "shared/backends/gpu/kernels/steps.h"
#include "shared/backends/gpu/routines.h"
#include "shared/kernels/indexing.h"

// The tests compile the same files for the CPU, with loops in place of the grid.
#ifndef TELETENSOR_GRID
#define TELETENSOR_GRID "shared/backends/gpu/kernels/grid.cuh"
#endif
#include TELETENSOR_GRID

namespace teletensor::gpu {

using kernels::Elements;

class Launch {
 public:
  explicit Launch(Run& run) : run_(run) {}

  template <int N, class Body>
  void operator()(const Walk<N>& walk, Index /*cost*/, const Body& body) const {
    if (walk.count > 0) start_points(run_.stream(), Grid(walk.count, 1), walk, body);
  }

  // Calls `body(team, item)` for each of at least one item.
  template <class Body>
  void teams(Index items, int team, const Body& body) const {
    start_teams(run_.stream(), Grid(items, team), body);
  }

  void* scratch(std::uint64_t size_bytes) { return run_.scratch(size_bytes); }
  kernels::Fault* fault(ErrorKind kind, std::string message) {
    return run_.fault(kind, std::move(message));
  }

 private:
  Run& run_;
};

// An op's `combine`, as an object.
template <class Op>
struct Combine {
  template <class T>
  TT_DEVICE T operator()(T a, T b) const {
    return Op::combine(a, b);
  }
};

}  // namespace teletensor::gpu
