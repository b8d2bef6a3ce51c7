// This is the device's part in a profile. Each piece of work that is sent gets a tag. The server
// times the work under that tag, and PyTorch's profiler records an event with the tag as its
// sequence number, inside the op that sent it. `teletensor._profiling` joins the two.
#pragma once

#include <ATen/record_function.h>

#include "client/connection/timed.h"
#include "client/python/device/devices.h"

namespace teletensor::device {

inline std::atomic<bool> is_profiling = false;

// A scope in which one op, replay or copy is sent.
class Launch {
 public:
  Launch(const Device& device, std::string_view name) {
    if (is_profiling.load(std::memory_order_relaxed)) begin(device, name);
  }

 private:
  void begin(const Device& device, std::string_view name);

  std::optional<client::Timed> timed_;
};

// A scope in which a thread waits for a server, which a profile shows as such.
class MarkedWait {
 public:
  MarkedWait();

 private:
  std::optional<at::RecordFunction> event_;
};

struct TimedWork {
  std::uint64_t tag;
  std::string_view name;  // It lasts until the next profile starts.
  int device;
  std::int64_t start_ns;  // By the system's clock.
  std::int64_t duration_ns;
};

void start_profile();
// Waits for each server that has been sent anything. A copy has an entry for each of its chunks.
std::vector<TimedWork> finish_profile();

}  // namespace teletensor::device
