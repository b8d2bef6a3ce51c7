// CPU devices allocate from the host's memory. Linux grants more of it than there is, and later
// kills a process of its own choice. So a worker looks at what is really left, on the machine and
// in its container, and refuses the allocation that would be too much. Any thread may use this.
#pragma once

#include <cstdint>
#include <filesystem>

namespace teletensor::server {

struct HostMemory {
  std::uint64_t free_bytes = 0;  // With the file cache, which the kernel can drop.
  std::uint64_t total_bytes = 0;
};

// The least of the machine's figures and of those of this process's control groups, as the files
// under `root` give them.
HostMemory read_host_memory(const std::filesystem::path& root = "/");

// What a worker whose tensors take `held_bytes` may still allocate. It leaves some for the machine,
// and counts the tensors that have not been touched yet. As a side effect, a kernel's allocation of
// much more than that fails from now on, until the next call.
HostMemory limit_host_memory(std::uint64_t held_bytes);

// If the kernel must kill a process all the same, it then takes a worker and not the supervisor.
void volunteer_for_oom_killer();

}  // namespace teletensor::server
