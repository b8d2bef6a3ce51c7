// A Mailbox lets other threads run functions on a loop's thread, in the order in which they post
// them.
#pragma once

#include <kj/function.h>

#include <mutex>
#include <vector>

#include "shared/net/event_loop.h"

namespace teletensor::net {

class Mailbox {
 public:
  explicit Mailbox(EventLoop& loop) : posted_(loop) { tasks_.add(run_posted()); }

  // The function must not throw. The caller bounds the queue.
  void post(kj::Function<void()> function) {
    {
      const std::scoped_lock lock(mutex_);
      functions_.push_back(kj::mv(function));
    }
    posted_.notify();
  }

 private:
  kj::Promise<void> run_posted() {
    return posted_.next().then([this] {
      std::vector<kj::Function<void()>> due;
      {
        const std::scoped_lock lock(mutex_);
        due.swap(functions_);
      }
      for (auto& function : due) function();
      return run_posted();
    });
  }

  std::mutex mutex_;
  std::vector<kj::Function<void()>> functions_;
  Notifier posted_;
  Tasks tasks_;
};

}  // namespace teletensor::net
