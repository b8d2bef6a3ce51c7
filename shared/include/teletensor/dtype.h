// A tensor is described by its shape and the type of its elements.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <string_view>
#include <vector>

namespace teletensor {

using Shape = std::vector<std::int64_t>;

// Numbered as in the schema. The complex and 8-bit float types are for the PyTorch device only.
enum class DType : std::uint8_t {
  kBool,
  kU8,
  kU16,
  kU32,
  kU64,
  kI8,
  kI16,
  kI32,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC32,
  kC64,
  kC128,
  kF8E4M3,
  kF8E5M2,
};

struct DTypeInfo {
  std::string_view name;
  std::uint8_t size_bytes;
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3", 1},
    {"float8_e5m2", 1},
});

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << info(dtype).name; }

// The codes of a quantized tensor. A restricted range leaves out the most negative integer, so that
// it is symmetric. Numbered as in graph files and on the wire.
enum class QuantFormat : std::uint8_t {
  kInt8,
  kInt8Restricted,
  kInt4,
  kInt4Restricted,
  kInt2,
  kInt2Restricted,
  kE4M3,
  kE5M2,
  kE2M1,
};

}  // namespace teletensor
