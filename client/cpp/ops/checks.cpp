#include "client/cpp/ops/checks.h"

#include <utility>

namespace teletensor::detail {
namespace {

int bits_in(DType dtype) { return 8 * info(dtype).size_bytes; }

// Bool, integer, float.
int category(DType dtype) { return int(dtype != DType::kBool) + int(kFloats.contains(dtype)); }

// The narrowest dtype that holds the values of both.
DType promote(std::string_view op, DType a, DType b) {
  if (a == b) return a;
  if (category(a) != category(b)) return category(a) > category(b) ? a : b;
  if (bits_in(a) < bits_in(b)) std::swap(a, b);
  if (kFloats.contains(a)) return bits_in(a) == 16 ? DType::kF32 : a;
  if (kSigned.contains(a) == kSigned.contains(b) ||
      (kSigned.contains(a) && bits_in(a) > bits_in(b)))
    return a;
  if (bits_in(a) < 64)
    return bits_in(a) == 8 ? DType::kI16 : bits_in(a) == 16 ? DType::kI32 : DType::kI64;
  throw Error(ErrorKind::kType, op, ": no dtype holds both ", a, " and ", b,
              "; convert one with astype");
}

template <class Integral>
bool fits(Integral integral, DType dtype) {
  const int value_bits = bits_in(dtype) - int(kSigned.contains(dtype));
  const std::uint64_t highest = UINT64_MAX >> (64 - value_bits);
  const std::int64_t lowest = kSigned.contains(dtype) ? -std::int64_t(highest) - 1 : 0;
  return std::cmp_greater_equal(integral, lowest) && std::cmp_less_equal(integral, highest);
}

}  // namespace

std::int64_t axis_of(std::string_view op, const Tensor& x, std::int64_t axis, std::int64_t extra) {
  const std::int64_t rank = x.rank() + extra;
  if (axis < -rank || axis >= rank)
    throw Error(ErrorKind::kIndex, op, ": ", describe(x), " has no axis ", axis);
  return axis < 0 ? axis + rank : axis;
}

Shape axes_of(std::string_view op, const Tensor& x, const Axes& axes) {
  Shape found;
  for (const std::int64_t axis : axes.values)
    found.push_back(axis_of(op, x, axis, x.rank() == 0 ? 1 : 0));
  for (std::int64_t axis = 0; axes.values.empty() && axis < x.rank(); ++axis) found.push_back(axis);
  std::ranges::sort(found);
  require(std::ranges::adjacent_find(found) == found.end(), op, "the axes ", Listed{axes.values},
          " name one twice");
  return x.rank() == 0 ? Shape() : found;
}

DType common_dtype(std::string_view op, const Tensors& values) {
  // Tensors with axes, tensors of rank 0, and numbers. A later group counts only if it is of a
  // higher category.
  std::array<std::optional<DType>, 3> groups;
  for (const Tensor& value : values) {
    auto& group = groups[is_number(value) ? 2 : value.rank() == 0 ? 1 : 0];
    group = promote(op, group.value_or(value.dtype()), value.dtype());
  }
  DType common = DType::kBool;
  for (const auto& group : groups) {
    if (group && category(*group) > category(common)) common = *group;
  }
  return common;
}

Number fitted(std::string_view op, const Number& number, DType dtype) {
  return std::visit(
      [&]<class T>(T value) -> Number {
        if (kFloats.contains(dtype)) return double(value);
        if (dtype == DType::kBool) return value != 0;
        if constexpr (std::is_same_v<T, double>) {
          require(value >= -0x1p63 && value < 0x1p63, op, value, " does not fit in ", dtype);
          return fitted(op, std::int64_t(value), dtype);
        } else {
          require(fits(+value, dtype), op, +value, " does not fit in ", dtype,
                  "; convert the tensor with astype");
          return value;
        }
      },
      number.value);
}

Tensor converted(std::string_view op, const Tensor& value, DType dtype) {
  const std::optional<Number>& number = state_of(value).number;
  if (!number) return value.astype(dtype);
  return Internals::make({.dtype = dtype, .number = fitted(op, *number, dtype)});
}

void require_floats(std::string_view op, const Tensor& x) {
  if (kFloats.contains(x.dtype())) return;
  throw Error(ErrorKind::kType, op, ": it needs a float dtype, not ", describe(x),
              "; convert with astype");
}

Tensor as_indices(std::string_view op, const Tensor& indices) {
  if (kIntegers.contains(indices.dtype())) return indices.astype(DType::kI64);
  throw Error(ErrorKind::kType, op, ": the indices must be integers, not ", describe(indices));
}

}  // namespace teletensor::detail
