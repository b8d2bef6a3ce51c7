// PyTorch's batch and group norms branch on the device's type before an op is dispatched. Every
// kind of batch norm is sent as `native_batch_norm`, for which the server picks its best kernel.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

void register_normalization(torch::Library& aten, torch::Library& autograd);

}  // namespace teletensor::device
