// Some of ATen's ops have only a CUDA kernel. Here they are written in its other ops, with that
// kernel's results. A client therefore sends the same ops to every server. A CPU server runs these,
// and so does the client itself for a server of protocol 1, which refuses such ops.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>

namespace teletensor::libtorch {

// `name` has its overload. Null if there is no such kernel.
const c10::KernelFunction* find_portable_kernel(std::string_view name);

}  // namespace teletensor::libtorch
