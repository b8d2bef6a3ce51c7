// What users keep on the server's disk must leave some of it for the machine.
#pragma once

#include <sys/statvfs.h>

#include <algorithm>
#include <cstdint>

#include "shared/base/descriptor.h"

namespace teletensor::server {

// On that file's disk. It leaves 2 GiB, or a twentieth of a small disk.
inline std::uint64_t usable_disk_bytes(const Descriptor& file) {
  struct statvfs disk{};
  if (fstatvfs(file.get(), &disk) != 0) return UINT64_MAX;
  const std::uint64_t free_bytes = disk.f_bavail * disk.f_frsize;
  const std::uint64_t spare_bytes =
      std::min<std::uint64_t>(std::uint64_t{2} << 30, disk.f_blocks * disk.f_frsize / 20);
  return free_bytes - std::min(free_bytes, spare_bytes);
}

}  // namespace teletensor::server
