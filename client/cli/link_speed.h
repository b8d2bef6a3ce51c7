// `teletensor bench` measures a session's link, with real work on its first device.
#pragma once

#include <chrono>

#include "client/connection/connection.h"

namespace teletensor::client {

using Seconds = std::chrono::duration<double>;

template <class Action>
Seconds time_of(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::steady_clock::now() - start;
}

// Sorted. There are at least nine, and more while they take less than `enough`.
std::vector<Seconds> time_round_trips(Stream& stream, Seconds enough);

// These double their work until one run of it takes `enough`.
struct Bandwidth {
  double up_bytes_per_second;
  double down_bytes_per_second;
};
Bandwidth measure_bandwidth(Stream& stream, Seconds enough, std::size_t most_bytes);

struct OpRate {
  double ops_per_second;
  double bytes_per_op;
};
// For a chain of additions. Throws if their sum is wrong.
OpRate measure_ops(Connection& connection, Seconds enough);

}  // namespace teletensor::client
