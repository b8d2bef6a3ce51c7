// The device makes tensors of its own, such as the meta tensors that give a result's shape. A
// user's dispatch modes and autograd must not see those.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>

namespace teletensor::device {

// Keeps the user's modes and autograd from seeing the tensors that the device makes for itself.
class Unobserved {
 public:
  Unobserved() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Unobserved() { at::impl::PythonTorchFunctionTLS::set_disabled_state(before_); }

 private:
  at::impl::TorchFunctionDisabledState before_ =
      at::impl::PythonTorchFunctionTLS::get_disabled_state();
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
};

}  // namespace teletensor::device
