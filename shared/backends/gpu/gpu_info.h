// This is what a vendor's driver tells of a GPU. Asking makes no context there.
#pragma once

#include <cstdlib>

#include "shared/backends/plugin.h"

namespace teletensor::gpu {

struct GpuInfo {
  std::string name;
  std::string identity;  // It differs between any two GPUs of a machine.
  std::uint64_t memory_bytes = 0;
  int architecture = 0;  // As in DeviceInfo.
  int warp_size = 32;    // AMD calls a warp a wavefront, and its GPUs have 32 or 64 lanes in one.
  bool has_memory_pools = false;
  Figures properties;
};

// Throws, and says why, unless the machine has that GPU.
const GpuInfo& require_gpu(std::uint32_t index);

// These two are parts of its message.

inline std::string describe_count(std::size_t count, std::string_view kind) {
  if (count == 0) return "no GPU";
  return concat("only ", kind, ":0", count > 1 ? concat(" to ", kind, ":", count - 1) : "");
}

// The variables are those that hide GPUs, and the program is one that lists them.
inline std::string check_first_of(std::initializer_list<const char*> variables,
                                  std::string_view program) {
  for (const char* const name : variables) {
    if (const char* const value = std::getenv(name))
      return concat("check ", name, ", which is '", printable(value), "'");
  }
  return concat("check ", program);
}

}  // namespace teletensor::gpu
