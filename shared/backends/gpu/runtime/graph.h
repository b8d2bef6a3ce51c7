// These turn the work that a thread gives to a stream into a graph. The GPU must be current.
#pragma once

#include "shared/backends/backend.h"
#include "shared/backends/gpu/runtime/handles.h"

namespace teletensor::gpu {

// The stream must be used for nothing else until the capture ends.
void begin_capture(cudaStream_t stream);

// The graph is launched into `target`. It throws if the work did anything but compute and copy
// within GPU memory, since the host's memory may have been freed by the next launch.
std::unique_ptr<Recording> end_capture(cudaStream_t stream, int gpu, cudaStream_t target);

}  // namespace teletensor::gpu
