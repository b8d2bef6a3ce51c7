// A sparse remote tensor is PyTorch's own, whose indices and values are dense remote tensors. No
// server knows of it. Many of the CPU's sparse kernels only call dense ops on those parts, so they
// serve here too. `teletensor._layouts.sparse` has the kernels that would read memory.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

// The fallback for each layout other than the dense one.
void run_or_refuse_layout(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack);

// For the ops that make a sparse tensor from a dense one, and those that a fallback would never
// see.
void register_sparse_kernels(torch::Library& dense, torch::Library& coo,
                             torch::Library& compressed);

}  // namespace teletensor::device
