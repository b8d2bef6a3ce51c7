// Older versions of lavapipe silently end a thread's loops after 65,535 turns in all, which would
// make long sums wrong.
#pragma once

#include "shared/backends/wgpu/runtime/context.h"

namespace teletensor::wgpu {

// It runs a longer loop, and throws if that is cut short.
void require_long_loops(Context& context);

}  // namespace teletensor::wgpu
