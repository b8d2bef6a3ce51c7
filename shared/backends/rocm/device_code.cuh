// This is what device code needs of AMD's compiler and of hipCUB.
#pragma once

#include <hip/hip_runtime.h>

#include <hipcub/hipcub.hpp>

#define TT_GRID_CONSTANT

namespace teletensor::gpu {

namespace cub = hipcub;

// CDNA and the GPUs before it are gfx9, and RDNA starts at gfx10.
#ifdef __GFX9__
inline constexpr int kWarp = 64;
#else
inline constexpr int kWarp = 32;
#endif

__device__ inline void sync_warp() { rocprim::wave_barrier(); }
__device__ inline void trap() { __builtin_trap(); }

}  // namespace teletensor::gpu
