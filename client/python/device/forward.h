// This is the one path by which ops reach a server. For a signature that it has seen, it encodes
// the call, looks up its plan, queues it and makes the outputs: no Python runs and nothing waits.
#pragma once

#include <torch/library.h>

#include "client/python/device/devices.h"
#include "client/python/device/op.h"

namespace teletensor::device {

// As a boxed kernel: replaces the op's arguments, at the top of the stack, with its returns.
void forward(const Op& op, torch::jit::Stack& stack);

// Registers `forward` for the aten ops that it should take whole, and as the fallback for the rest.
void register_forwarded_ops(torch::Library& aten, torch::Library& fallback);

// Set for TELETENSOR_BLOCKING, under which each op waits, and so raises its own error.
inline std::atomic<bool> is_blocking = false;

// Comes at the end of each call to the device. It raises the kernels' warnings, among other things.
void finish_call(const Device& device);

void synchronize(const Device& device);

}  // namespace teletensor::device
