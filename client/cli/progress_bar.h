// A ProgressBar shows a transfer on standard error, if that is a terminal.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace teletensor::client {

class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  // It wipes the line.
  ~ProgressBar();

  // The rate is counted from the first call on.
  void show(std::uint64_t done_bytes, std::uint64_t total_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Clock::time_point> started_;
  Clock::time_point next_;
  std::uint64_t first_bytes_ = 0;
};

}  // namespace teletensor::client
