// This is all of the backend's device code that only a GPU can run: two kernels that spread bodies
// over a grid, and the cooperation of a team's threads. The bodies are plain C++.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "shared/backends/cuda/plan/geometry.h"
#include "shared/backends/cuda/runtime/status.h"

#define TT_DEVICE __device__

namespace teletensor::cuda {

// The threads that share one item. All of them must make the same calls, with the same counts.
class Team {
 public:
  __device__ explicit Team(int size) : size_(size), rank_(threadIdx.x % size) {}

  __device__ bool leads() const { return rank_ == 0; }

  template <class Visit>
  __device__ void each(Index count, const Visit& visit) const {
    for (Index i = rank_; i < count; i += size_) visit(i);
  }

  // Combines `load(i)`, for at least one i and in a fixed but mixed order. All get the result.
  template <class T, class Load, class Combine>
  __device__ T reduce(Index count, const Load& load, Combine combine) const {
    T total = load(rank_ < count ? rank_ : 0);
#pragma unroll 4
    for (Index i = rank_ + size_; i < count; i += size_) total = combine(total, T(load(i)));
    const int with_items = count < size_ ? int(count) : size_;
    if (size_ == kWarp) {
      __shared__ typename cub::WarpReduce<T>::TempStorage by_warp[kBlock / kWarp];
      total = cub::WarpReduce<T>(by_warp[threadIdx.x / kWarp]).Reduce(total, combine, with_items);
      total = cub::ShuffleIndex<kWarp>(total, 0, 0xffffffff);
      __syncwarp();
    } else if (size_ == kBlock) {
      __shared__ typename cub::BlockReduce<T, kBlock>::TempStorage storage;
      __shared__ cub::Uninitialized<T> result;
      total = cub::BlockReduce<T, kBlock>(storage).Reduce(total, combine, with_items);
      if (leads()) result.Alias() = total;
      __syncthreads();
      total = result.Alias();
      __syncthreads();
    }
    return total;
  }

  // Calls `store(i, total)` with the combination of `load(0)` to `load(i)`.
  template <class T, class Load, class Combine, class Store>
  __device__ void scan(Index count, const Load& load, Combine combine, const Store& store) const {
    T before{};
    for (Index first = 0; first < count; first += size_) {
      const Index i = first + rank_;
      // What a thread past the end adds reaches no thread before it.
      T total = load(i < count ? i : first);
      T tile = total;
      if (size_ == kWarp) {
        __shared__ typename cub::WarpScan<T>::TempStorage by_warp[kBlock / kWarp];
        cub::WarpScan<T>(by_warp[threadIdx.x / kWarp]).InclusiveScan(total, total, combine, tile);
        __syncwarp();
      } else if (size_ == kBlock) {
        using Scan = cub::BlockScan<T, kBlock, cub::BLOCK_SCAN_WARP_SCANS>;
        __shared__ typename Scan::TempStorage storage;
        Scan(storage).InclusiveScan(total, total, combine, tile);
        __syncthreads();
      }
      if (i < count) store(i, first == 0 ? total : combine(before, total));
      before = first == 0 ? tile : combine(before, tile);
    }
  }

 private:
  int size_;
  int rank_;
};

template <int N, class Body>
__global__ void __launch_bounds__(kBlock)
    each_point(const Grid grid, const __grid_constant__ Walk<N> walk,
               const __grid_constant__ Body body) {
  for (Index i = (blockIdx.x * kBlock) + threadIdx.x; i < grid.items; i += grid.stride)
    body(walk.at(i));
}

template <class Body>
__global__ void __launch_bounds__(kBlock)
    each_item(const Grid grid, const __grid_constant__ Body body) {
  const Team team(grid.team);
  for (Index i = grid.first(blockIdx.x, threadIdx.x); i < grid.items; i += grid.stride)
    body(team, i);
}

template <int N, class Body>
void start_points(cudaStream_t stream, const Grid& grid, const Walk<N>& walk, const Body& body) {
  static_assert(sizeof grid + sizeof walk + sizeof body <= 4096, "the limit of older drivers");
  each_point<<<grid.blocks, kBlock, 0, stream>>>(grid, walk, body);
  check(cudaGetLastError(), "launch a kernel");
}

template <class Body>
void start_teams(cudaStream_t stream, const Grid& grid, const Body& body) {
  static_assert(sizeof grid + sizeof body <= 4096, "the limit of older drivers");
  each_item<<<grid.blocks, kBlock, 0, stream>>>(grid, body);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace teletensor::cuda
