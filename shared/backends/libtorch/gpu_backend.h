// This is the LibTorch backend on GPUs. ATen runs the ops, on the default stream, and owns the
// memory. The vendor's plugin does the copies, waits and collectives.
//
// A PyTorch for ROCm poses as one for CUDA: its devices, dispatch keys, hooks and the classes in
// c10::cuda keep those names. Only its headers, its libraries and the runtime's types have others.
#pragma once

#include "shared/backends/plugin.h"

namespace teletensor::libtorch {

// The kind of GPU that this PyTorch was built for: "cuda", "rocm", or "" for none.
inline constexpr std::string_view kGpuKind = TELETENSOR_TORCH_KIND;

// The plugin of that kind.
Plugin& gpu_plugin();

std::unique_ptr<Backend> make_gpu_backend(std::vector<DeviceName> devices);

}  // namespace teletensor::libtorch
