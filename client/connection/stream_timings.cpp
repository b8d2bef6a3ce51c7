// This is the part of a Stream that fetches the server's timings, for a profiler.

#include <kj/common.h>

#include <numeric>

#include "client/connection/stream_waits.h"

namespace teletensor::client {
namespace {

std::int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::span<char> bytes_of(std::span<Timing> timings) {
  return {reinterpret_cast<char*>(timings.data()), timings.size_bytes()};
}

}  // namespace

// The server reads its clock about halfway through a round trip for which it has nothing else to
// do.
std::vector<Timing> Stream::take_timings() {
  if (with_lock([this] { return timed_count_ == 0; })) return {};
  synchronize();
  instruction::Timings request;
  append([&] {
    request = {encoder_.new_id(), last_timed_device_, std::exchange(timed_count_, 0)};
    encoder_.put(request);
    note_fallible();
  });
  KJ_DEFER(release(request.id));
  Timing heading;
  const std::int64_t asked_ns = now_ns();
  download(request.id, 0, bytes_of({&heading, 1}));
  const std::int64_t offset_ns = std::midpoint(asked_ns, now_ns()) - heading.start_ns;
  std::vector<Timing> timings(std::min(heading.tag, request.count));
  download(request.id, sizeof heading, bytes_of(timings));
  for (Timing& timing : timings) timing.start_ns += offset_ns;
  return timings;
}

}  // namespace teletensor::client
