// This asks NVIDIA's management library about a GPU's memory. It counts every program's, and makes
// no context on the GPU.
#pragma once

#include "shared/backends/cuda/driver/nvidia_driver.h"

namespace teletensor {

// Nothing if the library is missing, or doesn't know.
std::optional<std::uint64_t> free_gpu_bytes(const GpuInfo& gpu);

}  // namespace teletensor
