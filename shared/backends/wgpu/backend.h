// The wgpu backend runs the core ops as WGSL shaders, on any adapter that WebGPU has.
#pragma once

#include "shared/backends/backend.h"

namespace teletensor::wgpu {

// It opens each adapter only when that is first used.
std::unique_ptr<Backend> make_backend(std::vector<DeviceName> devices);

}  // namespace teletensor::wgpu
