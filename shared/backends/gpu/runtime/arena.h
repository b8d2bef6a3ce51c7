// An Arena is the memory of recorded ops. A graph goes on using the addresses that it was recorded
// with, so what is freed here is kept, and only later recordings get it again. It must outlive what
// it hands out, and is for one thread.
#pragma once

#include <map>

#include "shared/backends/gpu/runtime/pool.h"

namespace teletensor::gpu {

class Arena {
 public:
  explicit Arena(Pool& pool) : pool_(pool) {}

  // As in Pool.
  Pool::Memory allocate(std::uint64_t size_bytes);
  void take_back(char* data) noexcept;

 private:
  using Blocks = std::multimap<std::uint64_t, Pool::Memory>;  // By size.

  Pool& pool_;
  Blocks free_;
  std::map<const char*, Blocks::node_type> lent_;
};

}  // namespace teletensor::gpu
