// The supervisor's handle on one worker process.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/ipc/channel.h"

namespace teletensor::server {

struct SessionStart {
  std::string secret;
  std::uint64_t memory_limit_bytes = 0;
  std::string peer_address;
  std::string peer_name;
  // Connects to another worker, or fails with the reason why not.
  std::function<kj::Promise<Descriptor>(const std::string& address, const std::string& server_name)>
      dial;
};

class WorkerProcess {
 public:
  // Starts this same program with `arguments`. Destroying the handle kills the process.
  WorkerProcess(net::EventLoop& loop, std::vector<std::string> arguments);
  ~WorkerProcess();

  // Resolves when the backend is loaded; fails with the reason if it never will be.
  kj::Promise<void> ready() { return ready_.addBranch(); }
  // Resolves when the process is gone, with why, for the log.
  kj::Promise<std::string> exited();

  void start(SessionStart session);
  void hand_over(int socket, std::string_view already_read, bool from_peer);
  // Has the worker tell its client why and exit, and kills it if it hasn't within a second.
  void end(const std::string& reason);
  void kill();

  int pid() const { return process_->pid; }
  const std::string& pin() const { return pin_; }
  const std::vector<std::string>& devices() const { return devices_; }
  const std::string& why_no_libtorch() const { return why_no_libtorch_; }
  std::uint64_t ops() const { return ops_; }
  std::uint64_t memory_bytes() const { return memory_bytes_; }

 private:
  kj::Promise<void> listen();
  void dial(std::uint64_t number, const std::string& address, const std::string& server_name);
  std::string describe_exit() const;

  net::EventLoop& loop_;
  kj::Own<Channel> channel_;
  net::OwnHandle<uv_process_t> process_;
  bool running_ = true;
  std::int64_t exit_status_ = 0;
  int exit_signal_ = 0;
  net::Bell reaped_;

  std::string pin_;
  std::vector<std::string> devices_;
  std::string why_no_libtorch_;
  std::uint64_t ops_ = 0;
  std::uint64_t memory_bytes_ = 0;
  std::string reason_;
  SessionStart session_;
  std::size_t dials_ = 0;

  kj::Own<kj::PromiseFulfiller<void>> became_ready_;
  kj::ForkedPromise<void> ready_ = nullptr;
  kj::ForkedPromise<void> gone_ = nullptr;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
