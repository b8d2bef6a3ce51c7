// This is what device code needs of NVIDIA's compiler and of CUB.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#define TT_GRID_CONSTANT __grid_constant__

namespace teletensor::gpu {

inline constexpr int kWarp = 32;

__device__ inline void sync_warp() { __syncwarp(); }
__device__ inline void trap() { __trap(); }

}  // namespace teletensor::gpu
