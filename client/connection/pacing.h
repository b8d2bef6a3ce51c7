// Pacing decides when the open batch should leave, from what the receipts say of the link and the
// server.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <optional>

namespace teletensor::client {

class Pacing {
 public:
  using Clock = std::chrono::steady_clock;

  void note_sent(Clock::time_point now) { sent_.push_back(last_sent_ = now); }
  // For the oldest batch that had none.
  void note_receipt(Clock::time_point now) {
    quickest_ = std::min(quickest_.value_or(Clock::duration::max()), now - sent_.front());
    sent_.pop_front();
  }

  // On loopback or in one rack, where bytes cost less than the time to compress them.
  bool is_near() const { return quickest_ && *quickest_ < kNear; }

  // How long a batch that nobody waits for may go on growing. Each costs about 300 bytes and wakes
  // three threads. So it is held for a small part of the link's delay, and for as long as the
  // server is behind.
  std::chrono::milliseconds holding_time(Clock::time_point now) const {
    if (sent_.empty()) return kShortestHold;
    const Clock::duration age = now - sent_.front();
    const Clock::duration hold = std::max(age / 8, age - quickest_.value_or(age));
    return std::clamp(std::chrono::floor<std::chrono::milliseconds>(hold), kShortestHold,
                      kLongestHold);
  }

  // Whether the server has run out of work, while a batch may have been held longer than it need
  // be.
  bool has_caught_up(Clock::time_point now) const {
    return sent_.empty() && now - last_sent_ > kShortestHold;
  }

 private:
  static constexpr std::chrono::microseconds kNear{500};
  static constexpr std::chrono::milliseconds kShortestHold{1};
  static constexpr std::chrono::milliseconds kLongestHold{20};

  std::deque<Clock::time_point> sent_;  // The credit bounds it.
  Clock::time_point last_sent_;
  std::optional<Clock::duration> quickest_;
};

// A wait leaves the server idle, and a timer can't fire in under a millisecond. So the program's
// own thread sends the first ops after a wait. A few ops and another wait still make one batch.
class HeadStart {
 public:
  void note_wait() { next_ = 0; }

  // For each op. It reads the clock only just after a wait.
  bool is_due() {
    if (next_ == kTimes.size()) return false;
    const Pacing::Clock::time_point now = Pacing::Clock::now();
    if (next_ == 0) first_op_ = now;
    if (now - first_op_ < kTimes.at(next_)) return false;
    return next_++ > 0;
  }

 private:
  static constexpr std::array kTimes = {
      std::chrono::microseconds(0), std::chrono::microseconds(100), std::chrono::microseconds(300),
      std::chrono::microseconds(600)};

  std::size_t next_ = 0;
  Pacing::Clock::time_point first_op_;
};

}  // namespace teletensor::client
