// Copies to, from and between remote devices, and reading one value.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

void register_copies(torch::Library& aten);

}  // namespace teletensor::device
