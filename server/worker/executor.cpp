#include "server/worker/executor.h"

#include <utility>

namespace teletensor::server {

Executor::Executor(net::EventLoop& loop) : job_finished_(loop), thread_([this] { work(); }) {
  tasks_.add(announce_finished_jobs());
}

Executor::~Executor() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  job_added_.notify_one();
  thread_.join();
}

kj::Promise<void> Executor::run(std::function<void()> job) {
  auto pair = kj::newPromiseAndFulfiller<void>();
  waiters_.push_back(kj::mv(pair.fulfiller));
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  job_added_.notify_one();
  return kj::mv(pair.promise);
}

void Executor::work() {
  for (;;) {
    std::function<void()> job;
    {
      std::unique_lock lock(mutex_);
      job_added_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
      if (stopping_) return;
      job = std::move(jobs_.front());
      jobs_.pop_front();
    }
    job();
    {
      const std::scoped_lock lock(mutex_);
      ++finished_;
    }
    job_finished_.notify();
  }
}

kj::Promise<void> Executor::announce_finished_jobs() {
  return job_finished_.next().then([this] {
    const std::scoped_lock lock(mutex_);
    for (; finished_ > 0; --finished_) {
      waiters_.front()->fulfill();
      waiters_.pop_front();
    }
    return announce_finished_jobs();
  });
}

}  // namespace teletensor::server
