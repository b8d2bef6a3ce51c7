// These look at AMD's kernel driver, amdgpu, through its files. They need no library.
#pragma once

#include "shared/backends/plugin.h"

namespace teletensor::rocm {

bool has_driver();

// /dev/kfd, and then the GPUs' files in /dev/dri.
std::vector<std::filesystem::path> device_files();

// Throws, and says why, unless there is a driver that this process may use.
void require_driver();

// These add what the driver tells of the GPU whose PCI address is among the figures. The second is
// slow, since it asks the GPU's firmware.
void add_memory(Figures& figures);
void add_activity(Figures& figures);

}  // namespace teletensor::rocm
