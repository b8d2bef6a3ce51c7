// This is how a team's threads work together, with CUB or hipCUB. The vendor's header gives
// `kWarp`, the lanes of a warp on the GPU that is being compiled for. The host must ask the GPU for
// that.
#pragma once

#ifdef TELETENSOR_HIP
#include "shared/backends/rocm/device_code.cuh"
#else
#include "shared/backends/cuda/device_code.cuh"
#endif
#include "shared/backends/gpu/plan/geometry.h"

namespace teletensor::gpu {

// The threads that share one item. All of them must make the same calls, with the same counts.
class Team {
 public:
  __device__ explicit Team(int size) : size_(size), rank_(threadIdx.x % size) {
    if (size != 1 && size != kWarp && size != kBlock) trap();
  }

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
      using Reduce = cub::WarpReduce<T, kWarp>;
      __shared__ typename Reduce::TempStorage by_warp[kBlock / kWarp];
      total = Reduce(by_warp[threadIdx.x / kWarp]).Reduce(total, combine, with_items);
      total = cub::ShuffleIndex<kWarp>(total, 0, ~0U);
      sync_warp();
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
        using Scan = cub::WarpScan<T, kWarp>;
        __shared__ typename Scan::TempStorage by_warp[kBlock / kWarp];
        Scan(by_warp[threadIdx.x / kWarp]).InclusiveScan(total, total, combine, tile);
        sync_warp();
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

}  // namespace teletensor::gpu
