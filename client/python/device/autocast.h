// `torch.autocast("remote")` makes the same casts that PyTorch makes for CUDA.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

// Both libraries are for the autocast key.
void register_autocast(torch::Library& aten, torch::Library& fallback);

}  // namespace teletensor::device
