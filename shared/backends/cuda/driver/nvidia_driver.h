// These ask NVIDIA's driver about this machine. The driver is loaded on demand, and nothing here
// needs the CUDA toolkit or makes a context on a GPU.
#pragma once

#include "shared/backends/gpu/gpu_info.h"

namespace teletensor::gpu {

struct NvidiaDriver {
  int cuda_version = 0;       // The newest that it supports, as 13000 for 13.0.
  std::vector<GpuInfo> gpus;  // The identity of each is its UUID, in 16 bytes.
};

// Null if there is none. Throws if there is one that doesn't work.
const NvidiaDriver* find_nvidia_driver();

// A function of the driver, which must have been found.
void* nvidia_driver_symbol(const char* name);

// Loads the driver without starting it, and says whether the machine has one.
bool load_nvidia_driver();

// "13.0".
std::string format_cuda_version(int version);

}  // namespace teletensor::gpu
