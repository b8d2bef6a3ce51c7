#include "server/worker/host_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "shared/base/text.h"

namespace teletensor::testing {
namespace {

// The files of a machine with 8,000 KiB, of which 5,000 are available.
class HostMemory : public ::testing::Test {
 protected:
  HostMemory() {
    write("proc/meminfo", "MemTotal: 8000 kB\nMemFree: 10 kB\nMemAvailable: 5000 kB\n");
  }
  ~HostMemory() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  std::pair<std::uint64_t, std::uint64_t> free_and_total() const {
    const server::HostMemory memory = server::read_host_memory(root_);
    return {memory.free_bytes, memory.total_bytes};
  }

 private:
  std::filesystem::path root_ = concat(::testing::TempDir(), "/host-memory-", getpid());
};

TEST_F(HostMemory, IsTheMachinesWhereNoGroupHasALimit) {
  write("proc/self/cgroup", "0::/service\n");
  write("sys/fs/cgroup/service/memory.max", "max\n");
  EXPECT_EQ(free_and_total(), std::pair(5000UL << 10, 8000UL << 10));
}

TEST_F(HostMemory, IsTheTightestGroupsAboveTheProcessWithItsFileCache) {
  write("proc/self/cgroup", "0::/users/service\n");
  write("sys/fs/cgroup/users/memory.max", "9000\n");
  write("sys/fs/cgroup/users/memory.current", "8500\n");
  write("sys/fs/cgroup/users/memory.stat", "anon 8200\nactive_file 100\ninactive_file 200\n");
  write("sys/fs/cgroup/users/service/memory.max", "4000\n");
  write("sys/fs/cgroup/users/service/memory.current", "1000\n");
  EXPECT_EQ(free_and_total(), std::pair(800UL, 4000UL));
}

TEST_F(HostMemory, IsAContainersUnderTheFirstVersionOfControlGroups) {
  write("proc/self/cgroup", "10:cpu:/docker/a\n4:memory:/docker/a\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  EXPECT_EQ(free_and_total(), std::pair(1500UL, 4000UL));
}

}  // namespace
}  // namespace teletensor::testing
