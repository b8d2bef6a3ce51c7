// An EncodedCall is a boxed call that has been checked for mixed devices, and put in the wire's
// form.
#pragma once

#include "client/python/device/devices.h"
#include "client/python/device/op.h"
#include "shared/ops/call_writer.h"

namespace teletensor::device {

// The device of the call's first remote tensor, or else the one that it names.
std::shared_ptr<Device> device_of(Arguments arguments);

class EncodedCall {
 public:
  // With `fresh_outs`, the server makes the `out` tensors rather than filling the caller's.
  EncodedCall(const Op& op, Arguments arguments, const Device& device, bool fresh_outs);

  // Everything that the outputs' layouts can depend on.
  std::string_view key() const { return longer_key_.empty() ? writer_.head() : longer_key_; }

  const CallWriter& writer() const { return writer_; }

  // Advances the call's generator if it has one, so it is called once, for the call that is sent.
  const Operands& finish_operands();

 private:
  void put(const c10::IValue& value, const Parameter& parameter);
  void put_tensor(const at::Tensor& tensor, const Parameter& parameter);
  void put_host_tensor(const at::Tensor& tensor);
  Error wrong_device(c10::Device found) const;

  const Op& op_;
  const Device& device_;
  bool fresh_outs_;
  CallWriter writer_;
  std::string longer_key_;
  std::optional<at::Generator> generator_;
};

}  // namespace teletensor::device
