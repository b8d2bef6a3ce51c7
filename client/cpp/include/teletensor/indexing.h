// These ops rearrange elements into a new tensor. Views are methods of Tensor.
//
// Index tensors have any integer dtype, and their values run from 0. One out of range is an error.
#pragma once

#include "teletensor/reductions.h"

namespace teletensor {

TELETENSOR_API Tensor concatenate(const std::vector<Tensor>& parts, std::int64_t axis = 0);
TELETENSOR_API Tensor stack(const std::vector<Tensor>& parts, std::int64_t axis = 0);
// Views of `size` each along the axis. The last may be shorter.
TELETENSOR_API std::vector<Tensor> split(const Tensor& x, std::int64_t size, std::int64_t axis = 0);
TELETENSOR_API Tensor flip(const Tensor& x, const Axes& axes = {});
// Tiles it that many times along each axis.
TELETENSOR_API Tensor repeat(const Tensor& x, const Shape& times);

enum class PadMode : std::uint8_t { kConstant, kReflect, kReplicate, kCircular };

struct Padding {
  std::int64_t before = 0;
  std::int64_t after = 0;
};

// `widths` are for the last axes, in the order of the axes. A negative width crops.
TELETENSOR_API Tensor pad(const Tensor& x, const std::vector<Padding>& widths,
                          PadMode mode = PadMode::kConstant, Number value = 0);

// A copy of x in which x.at(items) is the broadcast values.
TELETENSOR_API Tensor slice_assign(const Tensor& x, const std::vector<Subscript>& items,
                                   const Value& values);

// What happens where an index repeats: any one value stays, or they all add to the element of x.
enum class Combine : std::uint8_t { kReplace, kAdd };

// result[i][j] = x[indices[i][j]][j], for axis 0. The indices have as many axes as x.
TELETENSOR_API Tensor gather(const Tensor& x, std::int64_t axis, const Tensor& indices);
// A copy of x with result[indices[i][j]][j] = values[i][j], for axis 0.
TELETENSOR_API Tensor scatter(const Tensor& x, std::int64_t axis, const Tensor& indices,
                              const Tensor& values, Combine combine = Combine::kReplace);

// Whole slices along the axis. The indices' shape takes that axis's place.
TELETENSOR_API Tensor select(const Tensor& x, std::int64_t axis, const Tensor& indices);
// The reverse: `values` broadcasts to the shape that `select` gives.
TELETENSOR_API Tensor select_assign(const Tensor& x, std::int64_t axis, const Tensor& indices,
                                    const Tensor& values, Combine combine = Combine::kReplace);
// Rows of a table of [entries, width].
TELETENSOR_API Tensor embedding(const Tensor& table, const Tensor& indices);

// [count, rank]: the positions of the elements that are not zero. It reads the count back.
TELETENSOR_API Tensor nonzero(const Tensor& x);

}  // namespace teletensor
