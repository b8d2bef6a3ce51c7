// `teletensor doctor`: tries what `serve` would need of this machine, and prints a line for each.
#pragma once

#include "shared/backends/backend.h"

namespace teletensor::server {

// Returns whether all is well. With no devices it tries those that `serve` would choose.
bool doctor(const std::vector<DeviceName>& wanted);

}  // namespace teletensor::server
