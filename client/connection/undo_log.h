// A program runs ahead of its server, so by the time it hears that an op has failed it has gone on
// to change things of its own: an optimizer's step count, or which storage a parameter has. The
// server skips its part of all that. This log takes back the client's part, so that both are as
// they were at the failed op. An entry is dropped once the instructions before it are known to have
// succeeded. Any thread may use it.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "client/connection/stream.h"

namespace teletensor::client {

class UndoLog {
 public:
  // It gets the position of the failed instruction.
  using Undo = std::function<void(std::uint64_t position)>;

  explicit UndoLog(Stream& stream) : stream_(stream) {}

  // Whether anything that has been sent may yet turn out to have failed. If not, there is nothing
  // to remember.
  bool is_needed() const { return !is_undoing() && stream_.is_unsettled(); }

  // For a change that this thread makes now. `held_bytes` is the memory that `undo` keeps alive.
  void remember(Undo undo, std::uint64_t held_bytes = 0);

  // Comes after each call that may have thrown a failure or brought a receipt. It undoes what the
  // reported failures have overtaken, the latest first, and drops the entries that are safe.
  void update() {
    if (size_bytes_ > 0) apply_verdicts();
  }

  // Whether it holds so much that the caller should wait for the server, and then `update`.
  bool is_full() const { return size_bytes_ > kMostBytes; }
  bool is_empty() const { return size_bytes_ == 0; }

 private:
  static constexpr std::uint64_t kMostBytes = std::uint64_t{256} << 20;

  struct Entry {
    std::uint64_t position;
    std::uint64_t size_bytes;
    Undo undo;
  };

  static bool& is_undoing();
  void apply_verdicts();

  Stream& stream_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::deque<Entry>> by_thread_;
  std::atomic<std::uint64_t> size_bytes_ = 0;
  std::atomic<std::uint64_t> seen_verdicts_ = 0;
};

}  // namespace teletensor::client
