// These rules give the outputs of the ops whose shape function in PyTorch is missing, or describes
// another device's kernel than the server's. Each rule here follows the kernels of both the CPU and
// CUDA.
#pragma once

#include <ATen/core/stack.h>

#include "client/python/device/devices.h"
#include "client/python/device/op.h"

namespace teletensor::device {

// The op's results as meta tensors, or nothing if it has no rule. For an `out=` op they are what
// its `out` tensors should be. It throws for arguments that the kernel may refuse.
std::optional<torch::jit::Stack> apply_shape_rule(const Op& op, Arguments arguments,
                                                  const Device& device);

}  // namespace teletensor::device
