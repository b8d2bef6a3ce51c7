// A kernel reaches a tensor `x` only through functions that are written here for each shader:
// `x(i)`, `set_x(i, value)`, `x_pack(i)` and `set_x_pack(i, values)`. They hide its dtype, its
// offset and its pages.
#pragma once

#include "shared/backends/wgpu/shader/array.h"

namespace teletensor::wgpu {

// How the elements of a pack lie.
struct Packing {
  Index step = 1;
  // Whether every pack starts at a multiple of its width from the tensor's own start.
  bool is_aligned = false;
};

struct Binding {
  std::string name;
  Array array;
  bool writes = false;
  Packing packing;
};

// What may differ between the calls of one signature.
struct Placement {
  std::uint32_t pages = 0;
  bool is_vector = false;  // Whether a pack of four is loaded or stored as one value.

  bool operator==(const Placement&) const = default;
};

struct AccessorSettings {
  int width = 1;  // Of a pack.
  std::uint64_t page_bytes = 0;
  std::uint32_t first_binding = 0;
};

// They use the parameters `x_start` and `x_pack_step`.
std::string accessors_for(const Binding& binding, Placement placement,
                          const AccessorSettings& settings);

// `x(i)` and `x_pack(i)` for a tensor that has that value everywhere.
std::string uniform_accessors(std::string_view name, std::string_view type, std::string_view value,
                              int width);

}  // namespace teletensor::wgpu
