// Timings measures the instructions that a client has marked, for its profiler. A device that works
// in the background is asked by timestamps, and is not held up for them. It is used by the
// executor's thread.
#pragma once

#include <deque>
#include <map>

#include "shared/backends/backend.h"

namespace teletensor::server {

class Timings {
 public:
  explicit Timings(Backend& backend) : backend_(backend) {}

  // These two come before and after the work. If the device fails them, that timing is left out,
  // since the work itself reports the fault.
  void begin(std::uint64_t tag, DeviceId device);
  void end();
  bool is_open() const { return open_.has_value(); }

  // As the instruction `timings` writes them, with room for that many.
  std::vector<Timing> take(std::uint64_t count);

 private:
  // A point in a device's work, and when that was by the host's clock.
  struct Point {
    std::unique_ptr<Timestamp> stamp;
    std::int64_t time_ns = 0;
  };

  struct Span {
    std::uint64_t tag = 0;
    DeviceId device{};
    Point start;
    std::unique_ptr<Timestamp> end;
  };

  void read_oldest();

  Backend& backend_;
  std::optional<Span> open_;
  std::deque<Span> unread_;
  // The latest that is known on each device. CUDA's differences are too coarse to reach far.
  std::map<DeviceId, Point> anchors_;
  std::vector<Timing> finished_;
};

}  // namespace teletensor::server
