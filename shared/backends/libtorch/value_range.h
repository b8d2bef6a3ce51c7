// A ValueRange is the least and the greatest of a tensor's values, found in the order of its
// device's work. Making one never waits. It is for one thread at a time.
#pragma once

#include <ATen/core/Tensor.h>

#include "shared/backends/gpu_backend.h"

namespace teletensor::libtorch {

class ValueRange {
 public:
  // `gpu` is the tensor's, or null for the CPU. The tensor must have elements.
  ValueRange(const at::Tensor& values, Gpu* gpu);

  // Whether `ends` would return at once.
  bool has_arrived() { return !readback_ || readback_->passed(); }
  // Both are NaN if any value is.
  const std::array<at::Scalar, 2>& ends();

 private:
  void take(const void* bytes);

  at::ScalarType dtype_;
  std::unique_ptr<Readback> readback_;
  std::array<at::Scalar, 2> ends_;
};

// The last range that was measured in a buffer. A backward pass uses the indices of its forward
// pass again, and every layer of a model may use the same ones, so most checks find their answer
// here.
struct KnownRange {
  struct Key {
    bool operator==(const Key&) const = default;

    std::uint64_t version = 0;
    at::ScalarType dtype{};
    std::int64_t offset = 0;
    at::DimVector sizes;
    at::DimVector strides;
    std::optional<std::int64_t> ignored;
  };

  Key key;
  std::shared_ptr<ValueRange> range;
};

}  // namespace teletensor::libtorch
