// What programs expect of any accelerator, though a server on the CPU lacks it.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

// The libraries are for the device's key and its autograd key.
void register_composites(torch::Library& aten, torch::Library& autograd);

}  // namespace teletensor::device
