// A Frame is what a kernel gets: an op's checked arguments, with the addresses of its tensors.
#pragma once

#include "shared/kernels/walk.h"
#include "shared/ops/core/arithmetic.h"

namespace teletensor::kernels {

struct Array {
  void* data = nullptr;  // The first element.
  DType dtype = DType::kBool;
  Sizes sizes;
  Sizes strides;

  std::size_t rank() const { return sizes.size(); }
  Index count() const { return count_elements(sizes); }
  Shape strides_for(Sizes target) const { return broadcast_strides(sizes, strides, target); }
  // Counted from the last axis, which is 1.
  Index size_back(std::size_t axis) const { return sizes[rank() - axis]; }
  Index stride_back(std::size_t axis) const { return strides[rank() - axis]; }
};

// Reads and writes a tensor as W. The dtype is a run-time value, so one kernel serves all that
// compute in the same type.
template <class W>
class Elements {
 public:
  Elements() = default;
  explicit Elements(const Array& array) : data_(array.data), dtype_(array.dtype) {}

  TT_HOST_DEVICE explicit operator bool() const { return data_ != nullptr; }

  TT_HOST_DEVICE W operator[](Index i) const {
    if constexpr (std::is_same_v<W, float>) {
      if (dtype_ == DType::kF16) return decode_f16(as<std::uint16_t>(i));
      if (dtype_ == DType::kBF16) return decode_bf16(as<std::uint16_t>(i));
    } else if constexpr (std::is_same_v<W, std::int64_t>) {
      switch (dtype_) {
        case DType::kBool:
          return as<std::uint8_t>(i) != 0;
        case DType::kU8:
          return as<std::uint8_t>(i);
        case DType::kU16:
          return as<std::uint16_t>(i);
        case DType::kU32:
          return as<std::uint32_t>(i);
        case DType::kI8:
          return as<std::int8_t>(i);
        case DType::kI16:
          return as<std::int16_t>(i);
        case DType::kI32:
          return as<std::int32_t>(i);
        default:
          break;
      }
    }
    return as<W>(i);
  }

  TT_HOST_DEVICE void set(Index i, W value) const {
    if constexpr (std::is_same_v<W, float>) {
      if (dtype_ == DType::kF16) return put<std::uint16_t>(i, encode_f16(value));
      if (dtype_ == DType::kBF16) return put<std::uint16_t>(i, encode_bf16(value));
    } else if constexpr (std::is_same_v<W, std::int64_t>) {
      switch (dtype_) {
        case DType::kBool:
          return put<std::uint8_t>(i, value != 0);
        case DType::kU8:
        case DType::kI8:
          return put<std::uint8_t>(i, value);
        case DType::kU16:
        case DType::kI16:
          return put<std::uint16_t>(i, value);
        case DType::kU32:
        case DType::kI32:
          return put<std::uint32_t>(i, value);
        default:
          break;
      }
    }
    put<W>(i, value);
  }

 private:
  template <class T>
  TT_HOST_DEVICE T as(Index i) const {
    return static_cast<const T*>(data_)[i];
  }

  template <class T>
  TT_HOST_DEVICE void put(Index i, T value) const {
    static_cast<T*>(data_)[i] = value;
  }

  void* data_ = nullptr;
  DType dtype_ = DType::kBool;
};

// A tensor as unsigned integers of its elements' size, for kernels that only move them.
inline Elements<Index> bits_of(Array array) {
  const int size = info(array.dtype).size_bytes;
  array.dtype = size == 1   ? DType::kU8
                : size == 2 ? DType::kU16
                : size == 4 ? DType::kU32
                            : DType::kI64;
  return Elements<Index>(array);
}

// A tensor, or one number in place of all its elements.
template <class W>
struct Source {
  Elements<W> tensor;
  W number = 0;

  TT_HOST_DEVICE W operator[](Index i) const { return tensor ? tensor[i] : number; }
};

// Sums of floats are kept in double, which a long sum needs.
template <class W>
using Accumulator = std::conditional_t<ops::kIsReal<W>, double, W>;

// Calls `action.operator()<W>()` with the type that the dtype computes in.
template <class Action>
void with_compute_type(DType dtype, const Action& action) {
  if (dtype == DType::kF64) return action.template operator()<double>();
  if (dtype == DType::kU64) return action.template operator()<std::uint64_t>();
  if (kFloats.contains(dtype)) return action.template operator()<float>();
  return action.template operator()<std::int64_t>();
}

class Frame : public ops::Arguments {
 public:
  // What an argument holds in one call. An absent tensor is an array with no data and no axes.
  struct Slot {
    Array array;
    bool is_real = false;
    std::int64_t integral = 0;
    double real = 0;
  };

  using Arguments::Arguments;

  // A list's elements take the places from its own on, and what follows one is a constant.
  const Array& array(std::size_t i) const { return slots[i].array; }

  template <class W>
  W number(std::size_t i) const {
    return slots[i].is_real ? ops::convert<W>(slots[i].real) : W(slots[i].integral);
  }

  template <class W>
  Source<W> source(std::size_t i) const {
    return {Elements<W>(array(i)), number<W>(i)};
  }

  std::vector<Slot> slots;
  std::array<Array, 2> outputs;
  std::uint64_t seed = 0;
};

}  // namespace teletensor::kernels
