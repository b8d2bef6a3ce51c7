// This implements the core ops on NF4 and AWQ weights in terms of ATen's.
#pragma once

#include "shared/backends/libtorch/core_ops.h"

namespace teletensor::libtorch {

std::vector<at::Tensor> nf4_unpack(const CoreCall& in);
std::vector<at::Tensor> nf4_linear(const CoreCall& in);
std::vector<at::Tensor> awq_unpack(const CoreCall& in);
std::vector<at::Tensor> awq_linear(const CoreCall& in);

}  // namespace teletensor::libtorch
