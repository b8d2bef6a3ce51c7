// HIP's language for one block of threads, each of which is a thread of the host. SIMULATED_LANES
// is the width of a wavefront.
#pragma once

#include <array>
#include <barrier>
#include <cstdlib>

#define __device__
#define __shared__ static

inline thread_local struct {
  unsigned x;
} threadIdx;

namespace simulated {

inline constexpr int kThreads = 256;

template <int Count>
struct Barrier : std::barrier<> {
  Barrier() : std::barrier<>(Count) {}
};

// Waits for this thread's wavefront, or for its block.
template <int Count>
void meet() {
  static_assert(Count == SIMULATED_LANES || Count == kThreads, "this GPU has no such group");
  static std::array<Barrier<Count>, kThreads / Count> barriers;
  barriers.at(threadIdx.x / Count).arrive_and_wait();
}

}  // namespace simulated

inline void __syncthreads() { simulated::meet<simulated::kThreads>(); }
