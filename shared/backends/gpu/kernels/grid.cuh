// These two kernels spread bodies over a grid. The bodies are plain C++.
#pragma once

#include "shared/backends/gpu/kernels/team.cuh"
#include "shared/backends/gpu/runtime/status.h"

#define TT_DEVICE __device__

namespace teletensor::gpu {

template <int N, class Body>
__global__ void __launch_bounds__(kBlock)
    each_point(const Grid grid, const TT_GRID_CONSTANT Walk<N> walk,
               const TT_GRID_CONSTANT Body body) {
  for (Index i = (blockIdx.x * kBlock) + threadIdx.x; i < grid.items; i += grid.stride)
    body(walk.at(i));
}

template <class Body>
__global__ void __launch_bounds__(kBlock)
    each_item(const Grid grid, const TT_GRID_CONSTANT Body body) {
  const Team team(grid.team);
  for (Index i = grid.first(blockIdx.x, threadIdx.x); i < grid.items; i += grid.stride)
    body(team, i);
}

template <int N, class Body>
void start_points(cudaStream_t stream, const Grid& grid, const Walk<N>& walk, const Body& body) {
  static_assert(sizeof grid + sizeof walk + sizeof body <= 4096, "the limit of older drivers");
  forget_last_error();
  each_point<<<grid.blocks, kBlock, 0, stream>>>(grid, walk, body);
  check(cudaGetLastError(), "launch a kernel");
}

template <class Body>
void start_teams(cudaStream_t stream, const Grid& grid, const Body& body) {
  static_assert(sizeof grid + sizeof body <= 4096, "the limit of older drivers");
  forget_last_error();
  each_item<<<grid.blocks, kBlock, 0, stream>>>(grid, body);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace teletensor::gpu
