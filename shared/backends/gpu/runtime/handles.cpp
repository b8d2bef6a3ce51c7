#include "shared/backends/gpu/runtime/handles.h"

namespace teletensor::gpu {

OnGpu::OnGpu(int index) : previous_(save_current_gpu()) {
  check(cudaSetDevice(index), "open the GPU");
}

OnGpu::OnGpu(int index, std::nothrow_t /*tag*/) noexcept : previous_(save_current_gpu()) {
  drop(cudaSetDevice(index));
}

OnGpu::~OnGpu() { restore_current_gpu(previous_); }

Stream make_stream(bool urgent) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "make a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : 0),
        "make a stream");
  return Stream(stream);
}

Pinned allocate_pinned(std::size_t size_bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, size_bytes, cudaHostAllocDefault), "pin host memory");
  return Pinned(static_cast<char*>(memory));
}

Event::Event(cudaStream_t stream, bool is_timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, is_timed ? cudaEventDefault : cudaEventDisableTiming),
        "make an event");
  event_.reset(event);
  check(cudaEventRecord(event, stream), "record an event");
}

std::chrono::nanoseconds Event::since(const Event& earlier) const {
  earlier.wait();
  wait();
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "time an op");
  return std::chrono::round<std::chrono::nanoseconds>(
      std::chrono::duration<double, std::milli>(milliseconds));
}

}  // namespace teletensor::gpu
