// This implements the core ops in terms of ATen's.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "shared/ops/core/table.h"

namespace teletensor::libtorch {

// One call's arguments, as ATen takes them.
struct CoreCall : ops::Arguments {
  // A tensor, or a number as a tensor of rank 0. It is undefined for none. A list's elements take
  // the places from its own on.
  const at::Tensor& operator[](std::size_t i) const { return tensors[i]; }
  std::optional<at::Tensor> optional(std::size_t i) const {
    return is_tensor(i) ? std::optional(tensors[i]) : std::nullopt;
  }

  std::vector<at::Tensor> tensors;
  std::vector<at::Scalar> numbers;
  at::TensorOptions options;  // Of the first result.
};

// The results may be in any layout and dtype, and may be inputs.
using CoreOp = std::function<std::vector<at::Tensor>(const CoreCall&)>;

// Empty if ATen can't do that call as the table specifies it.
CoreOp find_core_op(const ops::CheckedCall& call, const Signature& signature);

}  // namespace teletensor::libtorch
