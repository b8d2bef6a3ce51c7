// A machine with GPUs, on the CPU. The GPU backend's own code is linked to it in place of a
// vendor's libraries, so that all of it but the .cu and .cuh files runs without a GPU. Like the
// backend, it is built for each vendor, whose own folder adds what only that one has.
//
// It is as unhelpful as the vendors' documentation allows. A stream's work runs only when something
// waits for it, so a missing wait reads stale bytes. New and freed memory is overwritten. What is
// left undefined ends the process. It says nothing of speed, or of the vendors' own bugs.
#pragma once

#include <functional>
#include <mutex>

#include "shared/backends/gpu/vendor.h"
#include "tests/gpu/simulator/faults.h"

// A name of the vendor's runtime. The simulator defines those, so a wrong alias in the backend
// shows.
#ifdef TELETENSOR_HIP
#define VENDOR(name) hip##name
#else
#define VENDOR(name) cuda##name
#endif

namespace teletensor::simulator {

using Status = VENDOR(Error_t);
using Stream = VENDOR(Stream_t);

void require(bool condition, std::string_view rule);

// Each vendor's folder defines these.
int current_gpu();
int warp_size();
bool is_default(Stream stream);
bool has_full_graphs();

inline constexpr int kPinned = -1;

std::unique_lock<std::recursive_mutex> lock();
// On a GPU, or kPinned.
Status allocate(void** data, int gpu, std::size_t size_bytes);
// From now on no call may name the memory. What this returns frees it.
std::function<void()> retire(void* data);

// The bytes must be in one allocation of the current GPU.
void require_on_gpu(const void* data, std::size_t size_bytes);

// For a call that may wait for a whole GPU. It must not come in the middle of an NCCL launch.
void note_blocking_call();

bool is_captured(Stream stream);
// For a library call that a graph can't have. False if the stream is not being captured.
bool invalidate_capture(Stream stream);

// The stream must be the current GPU's. A task that returns false is tried again later.
Status enqueue_task(Stream stream, std::function<bool()> task);

template <class Work>
Status enqueue(Stream stream, Work work) {
  return enqueue_task(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

}  // namespace teletensor::simulator
