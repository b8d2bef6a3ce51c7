// These types own the runtime's objects. Each belongs to the GPU that is current when it is made.
#pragma once

#include <memory>

#include "shared/backends/gpu/runtime/status.h"

namespace teletensor::gpu {

// Makes a GPU current on this thread, and then gives the thread back what it had.
class OnGpu {
 public:
  explicit OnGpu(int index);
  // For a destructor. If it fails, so will the calls that follow.
  OnGpu(int index, std::nothrow_t /*tag*/) noexcept;
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  std::intptr_t previous_;
};

// A handle of any of the vendor's libraries. Their destroyers fail only for a bad handle or
// context.
template <class Handle, auto Destroy>
struct Destroyer {
  using pointer = Handle;
  void operator()(Handle handle) const {
    if constexpr (std::is_same_v<decltype(Destroy(handle)), cudaError_t>) {
      drop(Destroy(handle));
    } else {
      Destroy(handle);
    }
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Handle, Destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Pinned = Owned<char*, cudaFreeHost>;

// It doesn't wait for the default stream. An urgent one's kernels go before others that are ready.
Stream make_stream(bool urgent = false);
Pinned allocate_pinned(std::size_t size_bytes);

// The point that a stream of the current GPU has been given work up to.
class Event {
 public:
  explicit Event(cudaStream_t stream, bool is_timed = false);

  bool passed() const { return is_ready(cudaEventQuery(event_.get())); }
  void wait() const { check(cudaEventSynchronize(event_.get()), "run an op"); }
  // Waits for both, which must be timed.
  std::chrono::nanoseconds since(const Event& earlier) const;
  // Makes the later work of a stream, on any GPU, wait for it.
  void hold(cudaStream_t other) const {
    check(cudaStreamWaitEvent(other, event_.get(), 0), "order two streams");
  }

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

}  // namespace teletensor::gpu
