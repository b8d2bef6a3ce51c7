// This folder is built twice: for NVIDIA's GPUs with ../cuda, and for AMD's with ../rocm. It calls
// the runtime by CUDA's names, which ../rocm/runtime.h gives to HIP's. A vendor's folder also
// defines what is declared here, and `require_gpu`, `make_allocator`, `Libraries::make` and
// `vendor_routine`.
#pragma once

#include <cstdint>

#ifdef TELETENSOR_HIP
#include "shared/backends/rocm/runtime.h"
#else
#include "shared/backends/cuda/runtime.h"
#endif

namespace teletensor::gpu {

// The stream that PyTorch's ops run on.
cudaStream_t default_stream();

// Whether every later call on the GPU fails, until the process ends.
bool is_sticky(cudaError_t status);

// These save and restore the GPU that this thread uses, or that it has none.
std::intptr_t save_current_gpu() noexcept;
void restore_current_gpu(std::intptr_t saved) noexcept;

// Whether a graph may have the runtime's own copies and fills as well as kernels, and may be
// destroyed while it runs.
bool has_full_graphs();

}  // namespace teletensor::gpu
