#include "shared/tensor/shape.h"

#include <algorithm>

#include "shared/base/error.h"

namespace teletensor {

std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (!__builtin_add_overflow(a, b, &sum)) return sum;
  throw Error(ErrorKind::kValue, "the size ", a, " + ", b, " overflows 63 bits");
}

std::int64_t checked_multiply(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (!__builtin_mul_overflow(a, b, &product)) return product;
  throw Error(ErrorKind::kValue, "the size ", a, " * ", b, " overflows 63 bits");
}

std::int64_t count_elements(Sizes sizes) {
  std::int64_t count = 1;
  bool empty = false;
  for (const std::int64_t size : sizes) {
    if (size < 0) {
      throw Error(ErrorKind::kValue, "the shape ", format_list(sizes), " has a negative size");
    }
    empty |= size == 0;
    if (size > 0 && __builtin_mul_overflow(count, size, &count)) {
      throw Error(ErrorKind::kValue, "the shape ", format_list(sizes), " overflows 63 bits");
    }
  }
  return empty ? 0 : count;
}

Shape contiguous_strides(Sizes sizes) {
  count_elements(sizes);
  Shape strides(sizes.size());
  std::int64_t stride = 1;
  for (auto axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(sizes[axis], 1);
  }
  return strides;
}

Layout contiguous_layout(DType dtype, Shape sizes) {
  Shape strides = contiguous_strides(sizes);
  return {dtype, std::move(sizes), std::move(strides)};
}

bool is_contiguous(Sizes sizes, Sizes strides) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return true;
  std::int64_t stride = 1;
  for (auto axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] != 1 && strides[axis] != stride) return false;
    stride *= sizes[axis];
  }
  return true;
}

Shape broadcast_shapes(Sizes a, Sizes b) {
  const Sizes longer = a.size() < b.size() ? b : a;
  const Sizes shorter = a.size() < b.size() ? a : b;
  Shape both(longer.begin(), longer.end());
  for (std::size_t axis = 0; axis < shorter.size(); ++axis) {
    std::int64_t& size = both[longer.size() - shorter.size() + axis];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) {
      throw Error(ErrorKind::kValue, "the shapes ", format_list(a), " and ", format_list(b),
                  " don't broadcast; counted from the end, sizes must be equal or 1");
    }
  }
  return both;
}

Shape broadcast_strides(Sizes sizes, Sizes strides, Sizes target) {
  const auto refuse = [&] {
    return Error(ErrorKind::kValue, "the shape ", format_list(sizes), " doesn't broadcast to ",
                 format_list(target), "; only sizes of 1 stretch");
  };
  if (sizes.size() > target.size()) throw refuse();
  Shape stretched(target.size());
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const std::size_t to = target.size() - sizes.size() + axis;
    if (sizes[axis] == target[to]) {
      stretched[to] = strides[axis];
    } else if (sizes[axis] != 1) {
      throw refuse();
    }
  }
  return stretched;
}

std::string describe_bad_index(std::int64_t axis_size) {
  return concat("an axis of size ", axis_size, " has no index");
}

Shape without_axis(Sizes sizes, std::size_t axis) {
  Shape rest(sizes.begin(), sizes.end());
  rest.erase(rest.begin() + axis);
  return rest;
}

Shape with_axis(Sizes sizes, std::size_t axis, std::int64_t value) {
  Shape changed(sizes.begin(), sizes.end());
  changed[axis] = value;
  return changed;
}

}  // namespace teletensor
