// This is NVIDIA's runtime, and the names that messages give its parts.
#pragma once

#include <cuda_runtime_api.h>

namespace teletensor::gpu {

inline constexpr const char* kKind = "cuda";
inline constexpr const char* kRuntimeName = "CUDA";
inline constexpr const char* kFftName = "cuFFT";
inline constexpr const char* kNcclName = "NCCL";

}  // namespace teletensor::gpu
