// Ops that a GPU's kernel takes more dtypes for than the CPU's does.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

void register_composites(torch::Library& aten);

}  // namespace teletensor::device
