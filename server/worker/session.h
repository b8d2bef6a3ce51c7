// A Session is the lasting part of a session: its devices and its tensors. It knows nothing of the
// client that uses them, which is an Attachment's job. It lives on the network thread.
#pragma once

#include "server/worker/executor.h"
#include "server/worker/interpreter.h"
#include "server/worker/session_config.h"

namespace teletensor::server {

class Session {
 public:
  // The cache may be null.
  Session(const SessionConfig& config, std::unique_ptr<Backend> backend, CacheFile* cache,
          Cluster& cluster, Executor& executor, Interpreter::Hooks hooks);

  const SessionConfig& config() const { return config_; }
  CacheFile* cache() const { return cache_; }
  Executor& executor() const { return executor_; }
  Interpreter& interpreter() { return interpreter_; }
  std::chrono::seconds idleness() const { return idleness_; }

  // Counts the time for which it has had no work, and gives back freed memory when that is due.
  // Returns why the session must end, if it must.
  std::optional<std::string> tick(std::chrono::seconds elapsed, bool has_worked);

 private:
  void run_between_batches(std::function<void()> work);

  const SessionConfig& config_;
  std::unique_ptr<Backend> backend_;
  CacheFile* cache_;
  Executor& executor_;
  Interpreter interpreter_;
  std::chrono::seconds idleness_{};
  std::size_t chores_ = 0;  // That the executor has yet to finish.
  net::Tasks tasks_;
};

}  // namespace teletensor::server
