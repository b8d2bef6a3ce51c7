// How a Stream's calls lock it and wait. Only the stream's own files include this.
#pragma once

#include <utility>

#include "client/connection/stream.h"

namespace teletensor::client {

inline void refuse_captured_wait() {
  Capture::refuse("waiting for a device", "wait after the capture, or after a replay");
}

// Wakes the transport only as it lets go. Woken earlier, that would at once block on the mutex.
class Stream::Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(const Stream& stream) : unique_lock(stream.mutex_), stream_(stream) {}
  Lock(Lock&&) = default;
  ~Lock() {
    if (owns_lock()) let_go();
  }

  void let_go() {
    const bool due = std::exchange(stream_.wake_due_, false);
    unlock();
    if (!due) return;
    const std::scoped_lock lock(stream_.wake_mutex_);
    stream_.wake_();
  }

 private:
  const Stream& stream_;
};

// One caller's wait for one or more receipts. Declare it before any lock: it takes the lock itself
// when it goes.
class Stream::Waiter {
 public:
  explicit Waiter(Stream& stream)
      : stream_(stream), completion_(std::make_shared<Completion>(stream.current_thread())) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

  Completion& completion() { return *completion_; }

  ~Waiter() {
    std::vector<std::shared_ptr<void>> owners;  // Destroyed last, as they may call anything.
    const Lock lock(stream_);
    completion_->stop_writing();
    stream_.leave_unattended(*completion_);
    auto& lenders = stream_.lenders_;
    for (; !lenders.empty() && stream_.window_.find(lenders.front().first) == nullptr;
         lenders.pop_front())
      owners.push_back(std::move(lenders.front().second));
  }

  void send(Batch::Wait wait) { stream_.send_wait(wait, completion_); }

  std::vector<Result> finish(Lock& lock) {
    ++stream_.round_trips_;
    stream_.block_until(lock, [this] { return completion_->is_done(); });
    if (const auto failure = stream_.claim_failure(*completion_)) throw Error(*failure);
    return std::move(completion_->results);
  }

 private:
  Stream& stream_;
  std::shared_ptr<Completion> completion_;
};

template <class Condition>
void Stream::block_until(Lock& lock, const Condition& condition) {
  while (!condition()) {
    if (ended_) throw Error(*ended_);
    if (silence_) throw Error(*silence_);
    lock.let_go();
    blocker_([&] {
      Lock waiting(*this);
      return changed_.wait_for(waiting, kPollInterval,
                               [&] { return condition() || ended_ || silence_; });
    });
    lock.lock();
  }
}

}  // namespace teletensor::client
