#include "shared/backends/wgpu/runtime/queue.h"

#include <cstring>

#include "shared/base/error.h"

namespace teletensor::wgpu {
namespace {

// A batch leaves once its cost reaches this: with that many commands, or sooner with large ones, so
// that the device starts on them.
constexpr std::uint64_t kBatchCommands = 128;
constexpr std::uint64_t kWorkgroupsPerCommand = 64;
constexpr std::uint64_t kStepsPerCommand = 16 << 20;
constexpr std::uint64_t kBytesPerCommand = 64 << 10;
// This bounds how far the host runs ahead, and so the copies that uploads wait in.
constexpr std::size_t kMostBatchesInFlight = 8;
constexpr std::size_t kMostBindGroups = 8192;
// WebGPU never asks for more alignment of a binding's offset than these 256 bytes.
constexpr std::size_t kParameterAlignmentWords = 64;

}  // namespace

Queue::Queue(LogicalDevice& device) : device_(device), handle_(wgpuDeviceGetQueue(device.get())) {
  const WGPUBufferDescriptor descriptor{.usage = WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst,
                                        .size = kBatchCommands * kMostParameterBytes};
  parameter_buffer_.reset(wgpuDeviceCreateBuffer(device.get(), &descriptor));
  device.check("make a buffer");
}

WGPUBindGroup Queue::bind_group_for(WGPUBindGroupLayout layout, std::span<Block* const> blocks) {
  const auto layout_address = reinterpret_cast<std::uintptr_t>(layout);
  key_.assign(reinterpret_cast<const char*>(&layout_address), sizeof layout_address);
  key_.append(reinterpret_cast<const char*>(blocks.data()), blocks.size_bytes());
  if (const auto known = bind_groups_.find(key_); known != bind_groups_.end())
    return known->second.get();
  std::vector<WGPUBindGroupEntry> entries = {
      {.binding = 0, .buffer = parameter_buffer_.get(), .size = kMostParameterBytes}};
  for (const Block* const block : blocks) {
    entries.push_back({.binding = std::uint32_t(entries.size()),
                       .buffer = block->buffer.get(),
                       .size = block->size_bytes});
  }
  const WGPUBindGroupDescriptor descriptor{
      .layout = layout, .entryCount = entries.size(), .entries = entries.data()};
  Handle<WGPUBindGroup, wgpuBindGroupRelease> group(
      wgpuDeviceCreateBindGroup(device_.get(), &descriptor));
  device_.check("bind an op's tensors");
  if (bind_groups_.size() == kMostBindGroups) bind_groups_.clear();
  return (bind_groups_[key_] = std::move(group)).get();
}

WGPUCommandEncoder Queue::encoder() {
  if (!encoder_) encoder_.reset(wgpuDeviceCreateCommandEncoder(device_.get(), nullptr));
  device_.check_work("take a command");
  return encoder_.get();
}

WGPUCommandEncoder Queue::encoder_between_passes() {
  if (pass_) wgpuComputePassEncoderEnd(pass_.get());
  pass_ = nullptr;
  return encoder();
}

void Queue::note_work(std::uint64_t cost) {
  cost_ += 1 + cost;
  if (cost_ >= kBatchCommands) flush();
}

void Queue::dispatch(const Pipeline& pipeline, std::span<Block* const> blocks,
                     std::span<const std::uint32_t> parameters, Grid grid) {
  device_.check_work("run an op");
  WGPUBindGroup group = bind_group_for(pipeline.layout, blocks);
  if (!pass_) pass_.reset(wgpuCommandEncoderBeginComputePass(encoder(), nullptr));
  parameters_.resize(parameters_.size() + (-parameters_.size() % kParameterAlignmentWords));
  const std::uint32_t offset_bytes = parameters_.size() * sizeof(std::uint32_t);
  parameters_.insert(parameters_.end(), parameters.begin(), parameters.end());
  wgpuComputePassEncoderSetPipeline(pass_.get(), pipeline.handle.get());
  wgpuComputePassEncoderSetBindGroup(pass_.get(), 0, group, 1, &offset_bytes);
  wgpuComputePassEncoderDispatchWorkgroups(pass_.get(), grid.workgroups, 1, 1);
  for (Block* const block : blocks) block->last_batch = batch_;
  note_work((grid.workgroups / kWorkgroupsPerCommand) + (grid.steps / kStepsPerCommand));
}

void Queue::copy(Block& to, std::uint64_t to_offset, Block& from, std::uint64_t from_offset,
                 std::uint64_t size_bytes) {
  wgpuCommandEncoderCopyBufferToBuffer(encoder_between_passes(), from.buffer.get(), from_offset,
                                       to.buffer.get(), to_offset, size_bytes);
  to.last_batch = from.last_batch = batch_;
  note_work(size_bytes / kBytesPerCommand);
}

void Queue::clear(Block& block) {
  wgpuCommandEncoderClearBuffer(encoder_between_passes(), block.buffer.get(), 0, block.size_bytes);
  block.last_batch = batch_;
  note_work(0);
}

// WebGPU puts a write before all the commands of the next submission.
void Queue::write(Block& to, std::uint64_t offset_bytes, std::string_view from) {
  if (to.last_batch == batch_) flush();
  device_.check_work("upload");
  wgpuQueueWriteBuffer(handle_.get(), to.buffer.get(), offset_bytes, from.data(), from.size());
  device_.check("upload");
  note_work(from.size() / kBytesPerCommand);
}

void Queue::read(Block& from, std::uint64_t offset_bytes, std::span<char> into) {
  wait_for(from.last_batch);
  const std::uint64_t size_bytes = (offset_bytes + into.size() + 3) / 4 * 4;
  std::optional<WGPUMapAsyncStatus> status;
  const auto on_mapped = [](WGPUMapAsyncStatus found, WGPUStringView, void* into_status, void*) {
    *static_cast<std::optional<WGPUMapAsyncStatus>*>(into_status) = found;
  };
  wgpuBufferMapAsync(from.buffer.get(), WGPUMapMode_Read, 0, size_bytes,
                     {nullptr, WGPUCallbackMode_AllowSpontaneous, on_mapped, &status});
  // No work is using the block, so the first poll maps it.
  while (!status) wgpuDevicePoll(device_.get(), 0, nullptr);
  device_.check("read a tensor");
  if (status != WGPUMapAsyncStatus_Success)
    throw Error(ErrorKind::kRuntime, device_.traits().name, " could not map a buffer to read it");
  const void* const data = wgpuBufferGetConstMappedRange(from.buffer.get(), 0, size_bytes);
  std::memcpy(into.data(), static_cast<const char*>(data) + offset_bytes, into.size());
  wgpuBufferUnmap(from.buffer.get());
}

std::uint64_t Queue::flush() {
  if (cost_ == 0) return batch_ - 1;
  const Handle<WGPUCommandBuffer, wgpuCommandBufferRelease> commands(
      wgpuCommandEncoderFinish(encoder_between_passes(), nullptr));
  encoder_ = nullptr;
  if (!parameters_.empty()) {
    wgpuQueueWriteBuffer(handle_.get(), parameter_buffer_.get(), 0, parameters_.data(),
                         parameters_.size() * sizeof(std::uint32_t));
  }
  parameters_.clear();
  cost_ = 0;
  // Submitting commands that have failed would end the process.
  device_.check_work("submit its ops");
  WGPUCommandBuffer submitted = commands.get();
  submitted_.push_back({batch_, wgpuQueueSubmitForIndex(handle_.get(), 1, &submitted)});
  const auto on_done = [](WGPUQueueWorkDoneStatus, void* self, void*) {
    ++static_cast<Queue*>(self)->finished_;
  };
  wgpuQueueOnSubmittedWorkDone(handle_.get(),
                               {nullptr, WGPUCallbackMode_AllowSpontaneous, on_done, this});
  const std::uint64_t flushed = batch_++;
  if (submitted_.size() > kMostBatchesInFlight) wait_for(submitted_.front().batch);
  return flushed;
}

// A driver resets a GPU that hangs, and so puts an end to this wait.
void Queue::wait_for(std::uint64_t batch) {
  if (batch == batch_) flush();
  for (; !submitted_.empty() && submitted_.front().batch <= batch; submitted_.pop_front()) {
    while (!has_finished(submitted_.front().batch)) {
      device_.check_work("finish its ops");
      wgpuDevicePoll(device_.get(), 1, &submitted_.front().index);
    }
  }
  device_.check_work("finish its ops");
}

void Queue::poll() {
  device_.check_work("finish its ops");
  wgpuDevicePoll(device_.get(), 0, nullptr);
}

}  // namespace teletensor::wgpu
