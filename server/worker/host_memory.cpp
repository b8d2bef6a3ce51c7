#include "server/worker/host_memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <thread>

#include "shared/base/process_memory.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kLeastReserveBytes = std::uint64_t{64} << 20;
constexpr std::uint64_t kMostReserveBytes = std::uint64_t{1} << 30;
constexpr std::uint64_t kStackBytes = std::uint64_t{8} << 20;

// What the two versions of control groups call things.
struct GroupFiles {
  const char* line;  // What precedes the group's path in /proc/self/cgroup.
  const char* mount;
  const char* limit;
  const char* usage;
  const char* statistics_prefix;
};
constexpr std::array<GroupFiles, 2> kVersions = {{
    {"0::/", "sys/fs/cgroup", "memory.max", "memory.current", ""},
    {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_"},
}};

std::uint64_t less(std::uint64_t bytes, std::uint64_t taken_bytes) {
  return bytes - std::min(bytes, taken_bytes);
}

// It is 0 for a missing file, and for the word "max".
std::uint64_t number_in(const fs::path& path) {
  std::uint64_t number = 0;
  std::ifstream(path) >> number;
  return number;
}

void apply_group(const fs::path& folder, const GroupFiles& files, HostMemory& memory) {
  const std::uint64_t limit_bytes = number_in(folder / files.limit);
  if (limit_bytes == 0) return;
  std::uint64_t used_bytes = number_in(folder / files.usage);
  const std::string prefix = files.statistics_prefix;
  std::ifstream statistics(folder / "memory.stat");
  std::string name;
  for (std::uint64_t bytes = 0; statistics >> name >> bytes;) {
    if (name == prefix + "active_file" || name == prefix + "inactive_file")
      used_bytes = less(used_bytes, bytes);
  }
  memory = {std::min(memory.free_bytes, less(limit_bytes, used_bytes)),
            std::min(memory.total_bytes, limit_bytes)};
}

// Thread stacks count towards the limit too, though they are hardly touched.
void limit_data(std::uint64_t more_bytes) {
  static const rlimit kGiven = [] {
    rlimit limit{};
    getrlimit(RLIMIT_DATA, &limit);
    return limit;
  }();
  static const std::uint64_t kStacksBytes = std::thread::hardware_concurrency() * kStackBytes;
  const rlim_t wanted = bytes_listed("/proc/self/status", "VmData") + kStacksBytes + more_bytes;
  const rlimit limit{std::min(wanted, kGiven.rlim_cur), kGiven.rlim_max};
  setrlimit(RLIMIT_DATA, &limit);
}

}  // namespace

HostMemory read_host_memory(const fs::path& root) {
  const std::string machine = root / "proc/meminfo";
  HostMemory memory{bytes_listed(machine, "MemAvailable"), bytes_listed(machine, "MemTotal")};
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const GroupFiles& files : kVersions) {
      const std::size_t start = line.find(files.line);
      if (start == std::string::npos || (start > 0 && files.line[0] != ':')) continue;
      // Each group above this one limits it too. A container may see only its own, at the top.
      fs::path folder = root / files.mount;
      apply_group(folder, files, memory);
      for (const fs::path& name : fs::path(line.substr(line.find('/', start) + 1)))
        apply_group(folder /= name, files, memory);
    }
  }
  return memory;
}

HostMemory limit_host_memory(std::uint64_t held_bytes) {
  HostMemory memory = read_host_memory();
  const std::uint64_t untouched_bytes =
      less(held_bytes, bytes_listed("/proc/self/status", "RssAnon"));
  const std::uint64_t reserve_bytes =
      std::clamp(memory.total_bytes / 16, kLeastReserveBytes, kMostReserveBytes);
  memory.free_bytes = less(memory.free_bytes, untouched_bytes + reserve_bytes);
  limit_data(memory.free_bytes + (reserve_bytes / 2));
  return memory;
}

void volunteer_for_oom_killer() { std::ofstream("/proc/self/oom_score_adj") << 1000; }

}  // namespace teletensor::server
