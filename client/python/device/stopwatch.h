// A Stopwatch adds up the time that a program's threads spend inside the device, for the
// benchmarks.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace teletensor::device {

// Runs for its lifetime, unless it is inside another.
class Stopwatch {
 public:
  static inline std::atomic<bool> is_on = false;
  static inline std::atomic<std::int64_t> total_ns = 0;

  Stopwatch() : runs_(is_on.load(std::memory_order_relaxed) && !is_running) {
    if (!runs_) return;
    is_running = true;
    start_ = Clock::now();
  }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() {
    if (!runs_) return;
    total_ns += std::chrono::nanoseconds(Clock::now() - start_).count();
    is_running = false;
  }

  // Takes the time of a wait for the server back out.
  template <class Wait>
  static void leave_out(const Wait& wait) {
    if (!is_running) return wait();
    const Clock::time_point start = Clock::now();
    wait();
    total_ns -= std::chrono::nanoseconds(Clock::now() - start).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static inline thread_local bool is_running = false;
  bool runs_;
  Clock::time_point start_;
};

}  // namespace teletensor::device
