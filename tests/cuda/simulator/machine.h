// A machine with GPUs, on the CPU. The cuda backend's own code is linked to it in place of NVIDIA's
// libraries, so that all of it but grid.cuh and radix_sort.cu runs without a GPU.
//
// It is as unhelpful as CUDA's documentation allows. A stream's work runs only when something waits
// for it, so a missing wait reads stale bytes. New and freed memory is overwritten, in stream
// order. What CUDA leaves undefined ends the process. It says nothing of speed, or of NVIDIA's own
// bugs.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "tests/cuda/simulator/faults.h"

namespace teletensor::simulator {

void require(bool condition, std::string_view rule);

int current_gpu();
// The bytes must be in one allocation of the current GPU.
void require_on_gpu(const void* data, std::size_t size_bytes);

// For a call that may wait for a whole GPU. It must not come in the middle of an NCCL launch.
void note_blocking_call();

// For a library call that a graph can't have. False if the stream is not being captured.
bool invalidate_capture(cudaStream_t stream);

// The stream must be the current GPU's. A task that returns false is tried again later.
cudaError_t enqueue_task(cudaStream_t stream, std::function<bool()> task);

template <class Work>
cudaError_t enqueue(cudaStream_t stream, Work work) {
  return enqueue_task(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

}  // namespace teletensor::simulator
