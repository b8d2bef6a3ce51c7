// A RemoteFunction is a function of tensors that has been captured as a program, so that each call
// is one instruction. Any thread may call it.
#pragma once

#include "client/cpp/devices/remote.h"

namespace teletensor::detail {

class RemoteFunction {
 public:
  using Tensors = std::vector<Tensor>;

  // Null if the device's server can't take it, or the device has none. The function must only run
  // ops, leave its inputs alone, and return new tensors. The inputs must each be at the start of a
  // storage of their own, and none of its ops runs on them.
  static std::unique_ptr<RemoteFunction> capture(
      const Device& device, const Tensors& inputs,
      const std::function<Tensors(const Tensors&)>& function);

  // The inputs must be laid out as the first were.
  Tensors operator()(const Tensors& inputs) const;

 private:
  struct Output {
    TensorState view;                    // It has no storage.
    std::optional<std::size_t> storage;  // Among the new ones, unless it is empty.
  };

  explicit RemoteFunction(Device device) : device_(std::move(device)) {}
  void find_outputs(const Tensors& results, client::Capture& capture);

  Device device_;  // It outlives the program.
  std::shared_ptr<client::Program> program_;
  std::vector<std::uint64_t> made_bytes_;
  std::vector<Output> outputs_;
};

}  // namespace teletensor::detail
