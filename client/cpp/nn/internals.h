// Sharding needs more of modules and parameters than the public headers offer, and gets it here.
#pragma once

#include "client/cpp/autodiff/record.h"
#include "teletensor/nn.h"

namespace teletensor::detail {

struct ModuleAccess {
  using WeakParameter = std::weak_ptr<nn::Parameter::State>;

  // Calls `validate` on the module and on each one within it.
  static void validate(const nn::Module& module);

  // Points the parameters of a copy of the module at those with the same ids.
  static void rebind(const nn::Module& module, nn::Module& copy,
                     const std::vector<nn::Parameter>& parameters);

  // Another handle with the model's id, role and trainability, on just that value.
  static nn::Parameter like(const nn::Parameter& model, Tensor value,
                            std::optional<nn::Slicing> slicing = {});

  static std::uint32_t& shard_key(const nn::Parameter& shard) { return shard.state_->shard_key; }

  static WeakParameter weak(const nn::Parameter& parameter) { return parameter.state_; }
  static std::optional<nn::Parameter> lock(const WeakParameter& weak);
};

// Of an optimizer's state for a parameter of that dtype.
inline DType moment_dtype(DType dtype) { return dtype == DType::kF64 ? dtype : DType::kF32; }

// Waits until the values are on their devices. A server reports a failed upload only to a wait.
void confirm(const Tensors& values);

}  // namespace teletensor::detail
