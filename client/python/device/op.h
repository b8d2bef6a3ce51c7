// An Op holds what the device needs to know about a dispatcher op, worked out once from its schema
// and name.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "client/python/device/op_traits.h"
#include "shared/ops/signature.h"

namespace teletensor::device {

using Arguments = std::span<c10::IValue>;

struct Parameter {
  Access access = Access::kRead;
  bool is_out = false;
  bool is_dtype = false;
  bool is_number = false;      // An int here is a value to compute with, not a size or an axis.
  bool stays_on_host = false;  // A tensor that kernels want in host memory, such as lengths.
  bool is_indices = false;     // Tensors that PyTorch lets be on the CPU, and moves.
};

struct Op {
  explicit Op(const c10::OperatorHandle& dispatcher_op);
  explicit Op(const char* name, const char* overload = "");

  c10::OperatorHandle handle;
  std::string name;  // With the overload.
  std::uint64_t schema_digest;
  std::vector<Parameter> parameters;
  // For each return, the parameter that it is, or none for a new value.
  std::vector<std::optional<std::size_t>> returned_parameters;
  bool has_out = false;
  bool has_indices = false;
  // The server must be asked about it, because its shapes depend on values, or because it returns
  // something that is not a tensor.
  bool data_dependent = false;
  // The traits that each call needs. See op_traits.h.
  bool seeded = false;
  bool is_elementwise = false;
  bool rearranges = false;
  bool numbers_set_shapes = false;
  bool exact_on_integers = false;
  // Stands in for it where a server is too old to have it, or is null.
  const c10::KernelFunction* portable_kernel;
};

// Calls `visit` on a tensor, or on each defined one in a list.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

// The tensors that a call writes, in order.
std::vector<at::Tensor> written_tensors(const Op& op, Arguments arguments);

}  // namespace teletensor::device
