// These ask NVIDIA's driver about this machine. The driver is loaded on demand, and nothing here
// needs the CUDA toolkit or makes a context on a GPU.
#pragma once

#include "shared/backends/plugin.h"

namespace teletensor {

struct GpuInfo {
  std::string name;
  std::string uuid;  // 16 bytes.
  std::uint64_t memory_bytes = 0;
  int architecture = 0;           // 86 for sm_86.
  bool has_memory_pools = false;  // Some virtual GPUs lack them.
  Figures properties;
};

struct NvidiaDriver {
  int cuda_version = 0;  // The newest that it supports, as 13000 for 13.0.
  std::vector<GpuInfo> gpus;
};

// Null if there is none. Throws if there is one that doesn't work.
const NvidiaDriver* find_nvidia_driver();

// Throws, and says why, unless the machine has that GPU.
const GpuInfo& require_gpu(std::uint32_t index);

// A function of the driver, which must have been found.
void* nvidia_driver_symbol(const char* name);

// Loads the driver without starting it, and says whether the machine has one.
bool load_nvidia_driver();

// "13.0".
std::string format_cuda_version(int version);

}  // namespace teletensor
