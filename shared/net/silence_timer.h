// A SilenceTimer measures for how long the other end of a connection has been silent. Any byte
// counts as a sign of life, so neither a long op nor a slow transfer looks like a dead peer. The
// time is counted in ticks and not read from a clock, so that what this process spent stopped is
// not held against the other end.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>

namespace teletensor::net {

class SilenceTimer {
 public:
  // `received_bytes` is the connection's total so far, or nothing while there is no connection.
  void tick(std::chrono::milliseconds elapsed, std::optional<std::uint64_t> received_bytes) {
    const bool has_heard =
        received_bytes && std::exchange(received_bytes_, *received_bytes) != *received_bytes;
    silence_ = has_heard ? std::chrono::milliseconds() : silence_ + elapsed;
  }

  // For a new connection.
  void restart() { *this = {}; }

  std::chrono::milliseconds silence() const { return silence_; }

 private:
  std::uint64_t received_bytes_ = 0;
  std::chrono::milliseconds silence_{};
};

}  // namespace teletensor::net
