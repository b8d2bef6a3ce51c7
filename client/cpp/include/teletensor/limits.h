// A Deadline or a Cancellable limits how long calls may take. Each is a scope that covers every
// call its thread makes while it lasts, on any device. Scopes nest.
//
//   teletensor::Deadline limit(250ms);
//   auto logits = model(x).to_vector<float>();  // or throws ErrorKind::kDeadline
//
// A call that waits for a server gives up within about 10 ms, and the session goes on; work that
// has been sent still runs. On a local device the op in progress finishes, and the next call
// throws. An optimizer's step that has begun to update its parameters is completed.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>

#include "teletensor/error.h"

namespace teletensor {

class TELETENSOR_API Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Deadline(Clock::time_point time);
  explicit Deadline(std::chrono::duration<double> timeout);
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;
  ~Deadline();

 private:
  Clock::time_point outer_;
};

// Copies share one flag, which any thread may set.
class CancelToken {
 public:
  void cancel() const { *flag_ = true; }
  bool cancelled() const { return *flag_; }

 private:
  std::shared_ptr<std::atomic<bool>> flag_ = std::make_shared<std::atomic<bool>>(false);
};

// Calls throw ErrorKind::kCancelled once the token is cancelled.
class TELETENSOR_API Cancellable {
 public:
  explicit Cancellable(CancelToken token);
  Cancellable(const Cancellable&) = delete;
  Cancellable& operator=(const Cancellable&) = delete;
  ~Cancellable();

  // By its own token, or by that of a scope around it.
  bool cancelled() const {
    return token_.cancelled() || (outer_ != nullptr && outer_->cancelled());
  }

 private:
  CancelToken token_;
  const Cancellable* outer_;
};

}  // namespace teletensor
