// These are the cpu backend's threads. They are OpenMP's, so that oneDNN's work and ours share one
// pool.
#pragma once

#include "shared/backends/host/host_backend.h"

namespace teletensor::cpu {

using host::Frame;
using host::Index;
using host::Routine;
using kernels::Array;

// A host::Divide. Small jobs, and jobs within a job, stay on the calling thread. No kernel's result
// depends on how its work is divided.
void divide(Index count, Index cost, host::RangeTask task);

}  // namespace teletensor::cpu
