// A Plan is the dispatches that one signature takes, with the scratch that they pass between them.
// It is made once, and each call then only supplies memory and numbers.
#pragma once

#include <deque>

#include "shared/backends/frame_plan.h"
#include "shared/backends/wgpu/runtime/context.h"
#include "shared/backends/wgpu/shader/dispatch.h"

namespace teletensor::wgpu {

class Plan final : public Kernel {
 public:
  // The signature must outlive it. It refuses an op that the device can't do, by name.
  Plan(Context& context, const Signature& signature);

  void run(Call& call) override;

  // The rest is for the routines that fill it in.

  const Traits& traits() const { return context_.traits(); }
  DType dtype() const { return frames_.call().dtype; }
  const kernels::Frame& arguments() const { return frames_.shapes(); }

  // An argument that is not a tensor gives an absent array of the op's dtype.
  Array input(std::size_t slot) const;
  Array output(std::size_t index = 0) const;
  Array scratch(DType dtype, const Shape& sizes);
  // For the name `fault`, which `raise_fault` writes. The error ends with the bad value.
  Array fault(ErrorKind kind, std::string message);

  Dispatch& add(std::string_view kernel, DType dtype, int width = 1) {
    return dispatches_.emplace_back(kernel, dtype, width);
  }

 private:
  struct Fault {
    std::size_t scratch;
    ErrorKind kind;
    std::string message;
  };

  Array array_at(std::size_t place, const kernels::Array& array) const;
  std::size_t first_scratch() const {
    return arguments().slots.size() + arguments().outputs.size();
  }
  Error named(const Error& error) const;
  void report_fault(const Fault& fault, Memory& flag, Call& call);

  Context& context_;
  FramePlan frames_;
  std::deque<Dispatch> dispatches_;
  std::vector<std::uint64_t> scratch_bytes_;
  std::optional<Fault> fault_;
};

}  // namespace teletensor::wgpu
