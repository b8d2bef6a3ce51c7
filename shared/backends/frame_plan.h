// A FramePlan turns the calls of one core signature into the frames that the shared kernels take.
#pragma once

#include "shared/backends/backend.h"
#include "shared/kernels/frame.h"
#include "shared/ops/core/table.h"

namespace teletensor {

class FramePlan {
 public:
  // Checks the signature, which must outlive it.
  explicit FramePlan(const Signature& signature);

  const ops::CheckedCall& call() const { return call_; }
  // Everything but addresses and numbers.
  const kernels::Frame& shapes() const { return shapes_; }
  // Whether any tensor that it writes has elements.
  bool has_work() const;

  // Adds the call's outputs, from `allocate(size_bytes)`. `address(buffer, offset_bytes,
  // size_bytes)` says where the kernel finds those bytes.
  template <class Allocate, class Address>
  kernels::Frame bind(Call& call, const Allocate& allocate, const Address& address) const {
    kernels::Frame frame = shapes_;
    frame.seed = call.seed;
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      kernels::Frame::Slot& slot = frame.slots[operands_[i].slot];
      if (const auto* const view = std::get_if<View>(&call.operands[i])) {
        if (view->buffer == nullptr) continue;
        slot.array.data = address(*view->buffer, view->offset * info(slot.array.dtype).size_bytes,
                                  operands_[i].extent_bytes);
      } else if (const auto* const real = std::get_if<double>(&call.operands[i])) {
        slot.is_real = true;
        slot.real = *real;
      } else {
        slot.integral = std::get<std::int64_t>(call.operands[i]);
      }
    }
    for (std::size_t i = 0; i < call_.outputs.size(); ++i) {
      const std::uint64_t size_bytes = call_.outputs[i].extent_bytes();
      const auto& buffer =
          call.outputs.emplace_back(size_bytes > 0 ? allocate(size_bytes) : nullptr);
      if (buffer) frame.outputs[i].data = address(*buffer, 0, size_bytes);
    }
    return frame;
  }

 private:
  struct OperandPlace {
    std::size_t slot;
    std::uint64_t extent_bytes;
  };

  void add_slot(const Argument& argument);

  ops::CheckedCall call_;
  kernels::Frame shapes_;
  std::vector<OperandPlace> operands_;
};

}  // namespace teletensor
