// These read sizes of memory as the kernel lists them under /proc.
#pragma once

#include <cstdint>
#include <fstream>
#include <string>

namespace teletensor {

// From a line such as "MemTotal: 123 kB", or 0 if there is none.
inline std::uint64_t bytes_listed(const std::string& path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name + ":"))
      return std::strtoull(line.c_str() + name.size() + 1, nullptr, 10) << 10;
  }
  return 0;
}

}  // namespace teletensor
