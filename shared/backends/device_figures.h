// This measures a device of any kind: a GPU by its plugin, and a CPU device by the machine's own
// figures.
#pragma once

#include "shared/backends/plugin.h"

namespace teletensor {

// For a CPU device it may take a tenth of a second. One thread calls it at a time.
Figures measure_device(const DeviceName& device);

}  // namespace teletensor
