// These ask NVIDIA's management library, NVML, about a GPU. It counts every program's use, and
// makes no context on the GPU. What it doesn't know is left out, and so is all if it is missing.
#pragma once

#include "shared/backends/cuda/driver/nvidia_driver.h"

namespace teletensor::gpu {

std::optional<std::uint64_t> free_gpu_bytes(const GpuInfo& gpu);

Figures measure_gpu(const GpuInfo& gpu);

}  // namespace teletensor::gpu
