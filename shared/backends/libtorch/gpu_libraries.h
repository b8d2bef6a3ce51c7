// A PyTorch for GPUs opens some libraries only when an op first needs them. Python's `import
// torch` helps it to find some, and a worker has no Python.
#pragma once

#include <c10/core/Device.h>

#include <string>

namespace teletensor::libtorch {

// Loads NVRTC or hipRTC, with any part of it that it can't find by itself.
void load_runtime_compiler();

// Loads them all as PyTorch would, tries NVRTC, and returns their names. It needs no GPU.
// Throws the cause and the remedy.
std::string load_gpu_libraries();

// Runs an op that needs each of them, or its counterpart in ROCm. It throws ATen's own errors.
void try_gpu_libraries(c10::Device device);

}  // namespace teletensor::libtorch
