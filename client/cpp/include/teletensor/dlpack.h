// These share host memory with other libraries, through DLPack 1. Include <dlpack/dlpack.h> to look
// inside the struct.
#pragma once

#include "teletensor/tensor.h"

struct DLManagedTensorVersioned;

namespace teletensor {

// Shares the tensor's memory until the receiver calls the deleter. The tensor must be on the host,
// the cpu or LibTorch's CPU.
TELETENSOR_API DLManagedTensorVersioned* to_dlpack(const Tensor& tensor);

// Takes over a tensor in host memory, and calls its deleter in the end, even if it throws. The
// result shares that memory, unless the device computes elsewhere, or the tensor is read-only or
// has a negative stride: then it is a copy.
TELETENSOR_API Tensor from_dlpack(DLManagedTensorVersioned* managed, const Device& device);

}  // namespace teletensor
