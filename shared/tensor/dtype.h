// These sets of dtypes say what an op accepts.
#pragma once

#include <initializer_list>

#include "teletensor/dtype.h"

namespace teletensor {

class DTypes {
 public:
  constexpr DTypes(std::initializer_list<DType> members) {
    for (const DType member : members) bits_ |= 1U << unsigned(member);
  }

  constexpr bool contains(DType dtype) const { return (bits_ >> unsigned(dtype) & 1) != 0; }
  constexpr bool operator==(const DTypes&) const = default;
  constexpr DTypes operator|(DTypes other) const {
    other.bits_ |= bits_;
    return other;
  }

 private:
  std::uint32_t bits_ = 0;
};

inline constexpr DTypes kHalves = {DType::kF16, DType::kBF16};
inline constexpr DTypes kFloats = kHalves | DTypes{DType::kF32, DType::kF64};
inline constexpr DTypes kSigned = {DType::kI8, DType::kI16, DType::kI32, DType::kI64};
inline constexpr DTypes kUnsigned = {DType::kU8, DType::kU16, DType::kU32, DType::kU64};
inline constexpr DTypes kIntegers = kSigned | kUnsigned;
inline constexpr DTypes kBits = kIntegers | DTypes{DType::kBool};
inline constexpr DTypes kNumbers = kFloats | kIntegers;
// What the core ops can hold. The other dtypes are for PyTorch's ops.
inline constexpr DTypes kCoreDTypes = kFloats | kBits;

}  // namespace teletensor
