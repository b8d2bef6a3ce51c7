// A Queue gathers commands into numbered batches, since a submission costs as much as dozens of
// dispatches. All takes effect in the order of the calls. Its Context's lock guards it.
#pragma once

#include <atomic>
#include <deque>

#include "shared/backends/wgpu/runtime/pipelines.h"
#include "shared/backends/wgpu/runtime/pool.h"

namespace teletensor::wgpu {

struct Grid {
  std::uint32_t workgroups = 1;
  std::uint64_t steps = 0;  // About how many multiply-adds they take together.
};

class Queue {
 public:
  explicit Queue(LogicalDevice& device);

  void dispatch(const Pipeline& pipeline, std::span<Block* const> blocks,
                std::span<const std::uint32_t> parameters, Grid grid);

  // Offsets and sizes are multiples of 4, and the two blocks of a copy differ.
  void copy(Block& to, std::uint64_t to_offset, Block& from, std::uint64_t from_offset,
            std::uint64_t size_bytes);
  void clear(Block& block);
  // It takes a copy of the bytes, and doesn't wait for the device.
  void write(Block& to, std::uint64_t offset_bytes, std::string_view from);
  // Waits for the last copy into a block that can be mapped, and for no later batch.
  void read(Block& from, std::uint64_t offset_bytes, std::span<char> into);

  // Submits the open batch, and returns the number of the last one.
  std::uint64_t flush();
  void wait_for(std::uint64_t batch);
  void poll();
  // Any thread may ask this. It is as of the last poll or wait.
  bool has_finished(std::uint64_t batch) const { return finished_ >= batch; }

  // They keep their blocks alive, and are known by those blocks' addresses.
  void forget_bind_groups() { bind_groups_.clear(); }

 private:
  struct Submission {
    std::uint64_t batch;
    WGPUSubmissionIndex index;
  };

  WGPUBindGroup bind_group_for(WGPUBindGroupLayout layout, std::span<Block* const> blocks);
  WGPUCommandEncoder encoder();
  WGPUCommandEncoder encoder_between_passes();
  void note_work(std::uint64_t cost);

  LogicalDevice& device_;
  Handle<WGPUQueue, wgpuQueueRelease> handle_;
  Handle<WGPUBuffer, wgpuBufferRelease> parameter_buffer_;
  std::unordered_map<std::string, Handle<WGPUBindGroup, wgpuBindGroupRelease>> bind_groups_;
  std::string key_;

  // The open batch.
  std::uint64_t batch_ = 1;
  std::uint64_t cost_ = 0;
  std::vector<std::uint32_t> parameters_;
  Handle<WGPUCommandEncoder, wgpuCommandEncoderRelease> encoder_;
  Handle<WGPUComputePassEncoder, wgpuComputePassEncoderRelease> pass_;

  std::deque<Submission> submitted_;
  std::atomic<std::uint64_t> finished_ = 0;
};

}  // namespace teletensor::wgpu
