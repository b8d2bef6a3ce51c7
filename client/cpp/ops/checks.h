// The public ops check and prepare their arguments with these, before a core op sees them.
#pragma once

#include "client/cpp/autodiff/record.h"
#include "client/cpp/dispatch.h"
#include "teletensor/ops.h"

namespace teletensor::detail {

// Throws "op: why".
template <class... Parts>
void require(bool condition, std::string_view op, const Parts&... why) {
  if (!condition) throw Error(ErrorKind::kValue, op, ": ", why...);
}

// Prints as `describe` would, but costs nothing unless it is printed.
struct Described {
  const Tensor& tensor;
};
inline std::ostream& operator<<(std::ostream& out, Described what) {
  return out << describe(what.tensor);
}

// Calls `action`, and puts the op's name before what it throws.
template <class Action>
auto naming(std::string_view op, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error(error.kind(), op, ": ", error.what());
  }
}

// The axis counted from the front. `extra` allows for axes that the op adds.
std::int64_t axis_of(std::string_view op, const Tensor& x, std::int64_t axis,
                     std::int64_t extra = 0);
// Sorted. None stands for all.
Shape axes_of(std::string_view op, const Tensor& x, const Axes& axes);

// For an op along one axis, which in PyTorch treats rank 0 as one element on axis 0.
inline Tensor at_least_1d(const Tensor& x) { return x.rank() == 0 ? x.reshape({1}) : x; }

// The dtype in which an op on all of these computes. They may be numbers.
DType common_dtype(std::string_view op, const Tensors& values);

// The number as a kernel takes it for that dtype. Refuses an integer that doesn't fit.
Number fitted(std::string_view op, const Number& number, DType dtype);
// A tensor or a number.
Tensor converted(std::string_view op, const Tensor& value, DType dtype);

// float32 for anything narrower. Formulas of many steps round once, at the end.
inline Tensor widened(const Tensor& x) {
  return kHalves.contains(x.dtype()) ? x.astype(DType::kF32) : x;
}

void require_floats(std::string_view op, const Tensor& x);
// As int64.
Tensor as_indices(std::string_view op, const Tensor& indices);

// The tensor's bytes in row-major order, as a flat tensor of a dtype that is no wider, which
// autodiff doesn't follow. It is a view if it can be.
Tensor reinterpreted(const Tensor& x, DType dtype);

// Uniform within 1 / sqrt(inputs), as PyTorch starts its layers.
Tensor initial_weights(const Shape& shape, std::int64_t inputs, const Device& device);

// The same codes and scales, laid out anew in row-major order, with those axes reversed.
Tensor repacked(const Tensor& quantized, const Shape& reversed = {});
// A quantized tensor like `model`, on other copies of its parts.
Tensor with_parts(const Tensor& model, const Tensor& packed, const Tensor& scales);

}  // namespace teletensor::detail
