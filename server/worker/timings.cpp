#include "server/worker/timings.h"

#include <utility>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

// A GPU's own queue of launches is no longer, so the oldest of these has passed.
constexpr std::size_t kMaxUnread = 2048;

std::int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Timings::begin(std::uint64_t tag, DeviceId device) try {
  open_.reset();
  if (finished_.size() + unread_.size() >= kMaxTimings) return;
  std::unique_ptr<Timestamp> stamp = backend_.timestamp(device);
  if (stamp && !anchors_.contains(device)) {
    stamp->since(*stamp);  // Once the device has come here, its clock and the host's are at one.
    anchors_[device] = {std::exchange(stamp, backend_.timestamp(device)), now_ns()};
  }
  open_ = Span{tag, device, {std::move(stamp), now_ns()}};
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

void Timings::end() try {
  std::optional<Span> span = std::exchange(open_, std::nullopt);
  if (!span) return;
  if (!span->start.stamp) {
    finished_.push_back({span->tag, span->start.time_ns, now_ns() - span->start.time_ns});
    return;
  }
  span->end = backend_.timestamp(span->device);
  unread_.push_back(*std::move(span));
  if (unread_.size() > kMaxUnread) read_oldest();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

void Timings::read_oldest() {
  Span span = std::move(unread_.front());
  unread_.pop_front();
  Point& anchor = anchors_.at(span.device);
  const std::int64_t start_ns = anchor.time_ns + span.start.stamp->since(*anchor.stamp).count();
  finished_.push_back({span.tag, start_ns, span.end->since(*span.start.stamp).count()});
  anchor = {std::move(span.start.stamp), start_ns};
}

std::vector<Timing> Timings::take(std::uint64_t count) {
  open_.reset();
  while (!unread_.empty()) read_oldest();
  anchors_.clear();
  std::vector<Timing> all = std::exchange(finished_, {});
  all.insert(all.begin(), {std::min<std::uint64_t>(all.size(), count), now_ns()});
  all.resize(count + 1);
  return all;
}

}  // namespace teletensor::server
