#include "shared/backends/cuda/runtime/gpu.h"

#include "shared/backends/cuda/libraries/nccl.h"

namespace teletensor::cuda {
namespace {

class EventFence final : public Fence {
 public:
  explicit EventFence(const CudaGpu& gpu) : gpu_(gpu.index()), event_(gpu.mark()) {}

  bool passed() override {
    const OnGpu current(gpu_);
    return event_.passed();
  }

 private:
  int gpu_;
  Event event_;
};

}  // namespace

CudaGpu::CudaGpu(int index, Stream own)
    : index_(index),
      own_(std::move(own)),
      stream_(own_ ? own_.get() : cudaStreamLegacy),
      uploader_(stream_) {}

Event CudaGpu::mark() const {
  const OnGpu current(index_);
  return Event(stream_);
}

void CudaGpu::write(char* to, std::string_view from) {
  const OnGpu current(index_);
  uploader_.write(to, from);
}

void CudaGpu::read(const char* from, std::span<char> into) {
  const OnGpu current(index_);
  const Event written(stream_);
  in_order_.read(from, into, &written);
}

void CudaGpu::write_aside(char* to, std::string_view from) {
  const OnGpu current(index_);
  aside_.write(to, from);
}

void CudaGpu::read_aside(const char* from, std::span<char> into) {
  const OnGpu current(index_);
  aside_.read(from, into);
}

void CudaGpu::synchronize() {
  const OnGpu current(index_);
  Event(stream_).wait();
}

std::unique_ptr<Fence> CudaGpu::fence() { return std::make_unique<EventFence>(*this); }

std::unique_ptr<NodeCollective> CudaGpu::node_collective(std::size_t index, std::size_t count,
                                                         Locate locate) {
  return make_nccl_end(*this, index, count, locate);
}

void CudaGpu::require_healthy() {
  const OnGpu current(index_);
  require_context();
}

}  // namespace teletensor::cuda
