#include "client/cli/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "shared/base/text.h"

namespace teletensor::client {
namespace {

constexpr std::size_t kBarChars = 24;
constexpr std::chrono::milliseconds kInterval(100);
constexpr const char* kWipe = "\r\x1b[K";

}  // namespace

ProgressBar::~ProgressBar() {
  if (started_) std::cerr << kWipe << std::flush;
}

void ProgressBar::show(std::uint64_t done_bytes, std::uint64_t total_bytes) {
  const Clock::time_point now = Clock::now();
  if (now < next_ || isatty(STDERR_FILENO) == 0) return;
  next_ = now + kInterval;
  if (!started_) first_bytes_ = done_bytes;
  started_ = started_.value_or(now);
  const double share =
      std::min(double(done_bytes) / double(std::max<std::uint64_t>(total_bytes, 1)), 1.0);
  std::string bar(std::size_t(share * kBarChars), '#');
  bar.resize(kBarChars, '-');
  std::string line =
      concat("[", bar, "] ", format_bytes(done_bytes), " of ", format_bytes(total_bytes));
  const double seconds = std::chrono::duration<double>(now - *started_).count();
  if (seconds > 1 && done_bytes > first_bytes_ && done_bytes <= total_bytes) {
    const double rate = double(done_bytes - first_bytes_) / seconds;
    const std::chrono::duration<double> left(std::ceil(double(total_bytes - done_bytes) / rate));
    line += concat(", ", format_bytes(std::uint64_t(rate)), "/s, ", format_duration(left), " left");
  }
  std::cerr << kWipe << line << std::flush;
}

}  // namespace teletensor::client
