// This is the LibTorch backend on GPUs. ATen runs the ops, on CUDA's default stream, and owns the
// memory. The cuda plugin does the copies, waits and collectives.
#pragma once

#include "shared/backends/backend.h"

namespace teletensor::libtorch {

std::unique_ptr<Backend> make_gpu_backend(std::vector<DeviceName> devices);

}  // namespace teletensor::libtorch
