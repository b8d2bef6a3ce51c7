#include "shared/backends/gpu/runtime/gpu.h"

#include "shared/backends/gpu/kernels/steps.h"
#include "shared/backends/gpu/libraries/nccl.h"
#include "shared/backends/gpu/runtime/graph.h"

namespace teletensor::gpu {
namespace {

class EventFence final : public Fence {
 public:
  explicit EventFence(const RuntimeGpu& gpu) : gpu_(gpu.index()), event_(gpu.mark()) {}

  bool passed() override {
    const OnGpu current(gpu_);
    return event_.passed();
  }

 private:
  int gpu_;
  Event event_;
};

class EventTimestamp final : public Timestamp {
 public:
  EventTimestamp(int gpu, cudaStream_t stream) : gpu_(gpu), event_(stream, /*is_timed=*/true) {}

  std::chrono::nanoseconds since(Timestamp& earlier) override {
    const OnGpu current(gpu_);
    return event_.since(static_cast<EventTimestamp&>(earlier).event_);
  }

 private:
  int gpu_;
  Event event_;
};

class SlotReadback final : public Readback {
 public:
  SlotReadback(const RuntimeGpu& gpu, PinnedSlots::Slot slot, std::size_t size_bytes)
      : gpu_(gpu.index()), slot_(std::move(slot)), size_bytes_(size_bytes), copied_(gpu.stream()) {}

  bool passed() override {
    const OnGpu current(gpu_);
    return copied_.passed();
  }

  std::string_view bytes() override {
    const OnGpu current(gpu_);
    copied_.wait();
    return {slot_.get(), size_bytes_};
  }

 private:
  int gpu_;
  PinnedSlots::Slot slot_;
  std::size_t size_bytes_;
  Event copied_;
};

}  // namespace

RuntimeGpu::RuntimeGpu(int index, Stream own)
    : index_(index),
      own_(std::move(own)),
      stream_(own_ ? own_.get() : default_stream()),
      uploader_(stream_) {}

Event RuntimeGpu::mark() const {
  const OnGpu current(index_);
  return Event(stream_);
}

void RuntimeGpu::write(char* to, std::string_view from) {
  const OnGpu current(index_);
  uploader_.write(to, from);
}

void RuntimeGpu::read(const char* from, std::span<char> into) {
  const OnGpu current(index_);
  const Event written(stream_);
  in_order_.read(from, into, &written);
}

void RuntimeGpu::write_unordered(char* to, std::string_view from) {
  const OnGpu current(index_);
  unordered_.write(to, from);
}

void RuntimeGpu::read_unordered(const char* from, std::span<char> into) {
  const OnGpu current(index_);
  unordered_.read(from, into);
}

void RuntimeGpu::clear(char* data, std::size_t size_bytes) {
  const OnGpu current(index_);
  if (size_bytes > 0) check(cudaMemsetAsync(data, 0, size_bytes, stream_), "clear memory");
}

void RuntimeGpu::synchronize() {
  const OnGpu current(index_);
  Event(stream_).wait();
}

std::unique_ptr<Fence> RuntimeGpu::fence() { return std::make_unique<EventFence>(*this); }

std::unique_ptr<Timestamp> RuntimeGpu::timestamp() {
  const OnGpu current(index_);
  return std::make_unique<EventTimestamp>(index_, stream_);
}

std::unique_ptr<NodeCollective> RuntimeGpu::node_collective(std::size_t index, std::size_t count,
                                                            Locate locate) {
  return make_nccl_end(*this, index, count, locate);
}

// A slot that is given back early is safe to reuse, since its next copy is later in the same
// stream.
std::unique_ptr<Readback> RuntimeGpu::read_soon(const char* from, std::size_t size_bytes) {
  const OnGpu current(index_);
  PinnedSlots::Slot slot = slots_.take();
  size_bytes = std::min(size_bytes, Readback::kMaxBytes);
  check(cudaMemcpyAsync(slot.get(), from, size_bytes, cudaMemcpyDeviceToHost, stream_),
        "read a flag");
  return std::make_unique<SlotReadback>(*this, std::move(slot), size_bytes);
}

void RuntimeGpu::begin_recording() {
  const std::shared_lock<Gpu> may_block(*this);
  const OnGpu current(index_);
  if (!recorded_) recorded_ = make_stream();
  begin_capture(recorded_.get());
  recording_thread_ = std::this_thread::get_id();
}

std::unique_ptr<Recording> RuntimeGpu::end_recording() {
  recording_thread_ = std::thread::id();
  const std::shared_lock<Gpu> may_block(*this);
  const OnGpu current(index_);
  return end_capture(recorded_.get(), index_, stream_);
}

void RuntimeGpu::copy(char* to, const char* from, std::size_t size_bytes) {
  const std::shared_lock<Gpu> may_block(*this);
  const OnGpu current(index_);
  copy_bytes(to, from, size_bytes);
}

void RuntimeGpu::copy_bytes(char* to, const char* from, std::size_t size_bytes) const {
  if (is_recording() && !has_full_graphs()) return copy_by_kernel(to, from, size_bytes, stream());
  check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDeviceToDevice, stream()), "copy a tensor");
}

void RuntimeGpu::require_healthy() {
  const OnGpu current(index_);
  require_context();
}

}  // namespace teletensor::gpu
