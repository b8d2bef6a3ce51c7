// An Event marks a point in a session's one stream.
#pragma once

#include <ATen/core/Tensor.h>

#include "client/python/device/devices.h"

namespace teletensor::device {

class Event {
 public:
  // Sends nothing unless it is timed.
  Event(std::shared_ptr<Device> device, bool timed);

  // Never waits.
  bool has_happened();
  void wait();
  // By the server's clock. It waits.
  double milliseconds_until(const Event& later) const;

 private:
  std::uint64_t batch();

  std::shared_ptr<Device> device_;
  at::Tensor time_;
  std::atomic<std::uint64_t> batch_;  // Whose answer shows that it has happened, or 0 if none yet.
};

}  // namespace teletensor::device
