// This tells `teletensor.explain()` of each wait and transfer, from the thread that makes it.
#pragma once

#include "client/python/device/devices.h"
#include "client/python/device/python.h"

namespace teletensor::device {

inline std::atomic<bool> is_explaining = false;

// `cause` is one that _explain.py knows, or else the name of an op.
template <class Action>
void observed(std::string_view cause, const Device& device, std::uint64_t size_bytes,
              const Action& action) {
  if (!is_explaining) return action();
  const auto start = std::chrono::steady_clock::now();
  const std::uint64_t before = device.stream().round_trips();
  action();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  explain_in_python(cause, device.index, device.stream().round_trips() - before, size_bytes,
                    time.count());
}

}  // namespace teletensor::device
