// A Context is all that this process has on one adapter. Any thread may call it.
#pragma once

#include "shared/backends/wgpu/runtime/queue.h"
#include "shared/base/error.h"

namespace teletensor::wgpu {

class Context;

// WebGPU limits a buffer's size, so a storage is a run of pages. All but the last are full.
struct Memory final : Buffer {
  Memory(Context& on, std::uint64_t size) : context(on), size_bytes(size) {}

  Context& context;
  std::uint64_t size_bytes;
  std::vector<Pool::Lease> pages;
};

// Bytes of one page on their way to the host.
struct Readback {
  Pool::Lease staging;
  std::uint64_t offset_bytes = 0;
};

class Context {
 public:
  // It lasts as long as the process.
  static Context& open(std::uint32_t index);

  const Traits& traits() const { return device_.traits(); }

  // These two may be used only with the lock.
  std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }
  Queue& queue() { return queue_; }
  Pipelines& pipelines() { return pipelines_; }

  // Throws if that much more is sure not to fit.
  void require_room(std::uint64_t size_bytes) const;
  std::unique_ptr<Memory> allocate(std::uint64_t size_bytes);
  MemoryUse memory_use() const { return pool_.use(); }
  void reset_peak_memory() { pool_.reset_peak(); }
  void limit_memory(std::uint64_t size_bytes) { limit_bytes_ = size_bytes; }
  void release_cached_memory();

  void write(Memory& to, std::uint64_t offset_bytes, std::string_view from);
  void read(Memory& from, std::uint64_t offset_bytes, std::span<char> into);
  // New memory here with those bytes, which start at a multiple of 4 and may be on another adapter.
  std::unique_ptr<Memory> copy_of(Memory& from, std::uint64_t offset_bytes,
                                  std::uint64_t size_bytes);

  // The second waits for the work before the first, and for no later batch.
  Readback begin_read(Memory& from, std::uint64_t offset_bytes, std::uint64_t size_bytes);
  void end_read(const Readback& readback, std::span<char> into);

  void synchronize();
  std::unique_ptr<Fence> fence();

 private:
  class BatchFence;

  explicit Context(std::uint32_t index);

  Pool::Lease take_page(std::uint64_t size_bytes);
  Error out_of_memory(std::uint64_t size_bytes) const;
  Block& page_at(Memory& memory, std::uint64_t offset_bytes) const;
  // How many of those bytes to move at once. They are in one page.
  std::uint64_t piece_at(std::uint64_t offset_bytes, std::uint64_t size_bytes) const;
  void write_within_word(Memory& to, std::uint64_t offset_bytes, std::string_view from);

  std::recursive_mutex mutex_;
  LogicalDevice device_;
  Pipelines pipelines_{device_};
  Queue queue_{device_};
  Pool pool_{device_, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst};
  Pool staging_{device_, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst};
  std::uint64_t capacity_bytes_;
  std::atomic<std::uint64_t> limit_bytes_ = UINT64_MAX;
};

}  // namespace teletensor::wgpu
