// A Pool makes WebGPU buffers, and keeps freed ones for reuse. Work runs in order, so a buffer may
// be reused at once. Any thread may free a block or ask for the use; all else needs the Context's
// lock.
#pragma once

#include <map>
#include <mutex>

#include "shared/backends/backend.h"
#include "shared/backends/wgpu/runtime/logical_device.h"

namespace teletensor::wgpu {

struct Block {
  Handle<WGPUBuffer, wgpuBufferRelease> buffer;
  std::uint64_t size_bytes = 0;
  std::uint64_t last_batch = 0;  // The Queue's number for the last batch that uses it.
};

class Pool {
 public:
  struct GiveBack {
    Pool* pool = nullptr;
    void operator()(Block* block) const { pool->give_back(std::unique_ptr<Block>(block)); }
  };
  using Lease = std::unique_ptr<Block, GiveBack>;

  Pool(LogicalDevice& device, WGPUBufferUsage usage) : device_(device), usage_(usage) {}

  // What a block of at least that many bytes takes. There are four sizes to each doubling.
  static std::uint64_t rounded_up(std::uint64_t size_bytes);

  // Null if it keeps none of that size.
  Lease reuse(std::uint64_t size_bytes);
  Lease create(std::uint64_t size_bytes);
  // Lets go of the freed blocks. The driver gets each back once nothing else refers to it.
  void trim();

  MemoryUse use() const;
  void reset_peak();

 private:
  void give_back(std::unique_ptr<Block> block);

  LogicalDevice& device_;
  WGPUBufferUsage usage_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, std::vector<std::unique_ptr<Block>>> freed_;  // By size.
  MemoryUse use_;
};

}  // namespace teletensor::wgpu
