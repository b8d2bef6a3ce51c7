// This kernel runs one signature of a `core::` op.
#pragma once

#include "shared/backends/libtorch/kernel.h"

namespace teletensor::libtorch {

std::unique_ptr<Kernel> prepare_core_kernel(const Signature& signature, c10::Device device);

}  // namespace teletensor::libtorch
