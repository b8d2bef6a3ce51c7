// For a CUDA tensor PyTorch chooses between cuDNN's batch norm and its own before any op is
// dispatched, so a client only ever sends its own. These kernels make that choice on the server.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>

namespace teletensor::libtorch {

// For `aten::native_batch_norm` and its backward op, and null for any other. In evaluation the
// saved statistics are empty, on every device.
const c10::KernelFunction* find_batch_norm_kernel(std::string_view name);

}  // namespace teletensor::libtorch
