// An Array is a tensor as a plan sees it: a layout, in memory that each call of the op supplies.
#pragma once

#include <optional>

#include "shared/kernels/frame.h"

namespace teletensor::wgpu {

using kernels::Index;

struct Array {
  std::size_t rank() const { return sizes.size(); }
  Index count() const { return count_elements(sizes); }
  Index size_bytes() const { return info(dtype).size_bytes; }  // Of an element.
  Shape strides_for(Sizes target) const { return broadcast_strides(sizes, strides, target); }
  // Counted from the last axis, which is 1.
  Index size_back(std::size_t axis) const { return sizes[rank() - axis]; }
  Index stride_back(std::size_t axis) const { return strides[rank() - axis]; }
  // Of a vector that may be absent.
  Index step() const { return strides.empty() ? 0 : strides.front(); }

  Array viewed(Shape other_sizes, Shape other_strides) const {
    return {dtype, place, std::move(other_sizes), std::move(other_strides), offset};
  }

  // As unsigned integers of its elements' size, for kernels that only move them.
  Array bits() const {
    Array same = *this;
    same.dtype = size_bytes() == 1   ? DType::kU8
                 : size_bytes() == 2 ? DType::kU16
                 : size_bytes() == 4 ? DType::kU32
                                     : DType::kU64;
    return same;
  }

  DType dtype = DType::kI64;
  // The Plan's number for its memory. With none it reads as zeros, and writes to it are dropped.
  std::optional<std::size_t> place;
  Shape sizes;
  Shape strides;
  Index offset = 0;  // In elements.
};

}  // namespace teletensor::wgpu
