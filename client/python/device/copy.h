// These kernels copy tensors to, from and between remote devices, and read one value.
#pragma once

#include <torch/library.h>

#include "client/group/group_call.h"

namespace teletensor::device {

// Where a dense remote tensor's bytes start.
client::Place place_of(const at::Tensor& tensor, Access access);

void register_copies(torch::Library& aten);

}  // namespace teletensor::device
