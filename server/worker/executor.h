// The Executor is the thread that runs a session's batches, so that the network thread can always
// answer. One thread serves all of the session's devices: GPU work is asynchronous anyway, and
// stream order then needs no further synchronisation.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "shared/net/event_loop.h"

namespace teletensor::server {

class Executor {
 public:
  explicit Executor(net::EventLoop& loop);
  ~Executor() noexcept;

  // Resolves on the loop's thread once `job` has run, after all earlier jobs. The job must not
  // throw, and runs even if the promise is dropped. The caller bounds the queue.
  kj::Promise<void> run(std::function<void()> job);

 private:
  void work();
  kj::Promise<void> announce_finished_jobs();

  std::mutex mutex_;
  std::condition_variable job_added_;
  std::deque<std::function<void()>> jobs_;
  std::size_t finished_ = 0;
  bool stopping_ = false;

  net::Notifier job_finished_;
  std::deque<kj::Own<kj::PromiseFulfiller<void>>> waiters_;
  net::Tasks tasks_;
  std::thread thread_;
};

}  // namespace teletensor::server
