// A ChildProcess is this same program, which the supervisor has started again as a worker, a
// compiler or a keeper. It gets none of the variables that may be secrets.
#pragma once

#include <string>
#include <vector>

#include "shared/base/descriptor.h"
#include "shared/net/event_loop.h"

namespace teletensor::server {

class ChildProcess {
 public:
  // The first argument is the subcommand. The child finds the socket at kWorkerChannelDescriptor.
  ChildProcess(net::EventLoop& loop, std::vector<std::string> arguments, const Descriptor& socket);

  void send_signal(int number);
  // For one caller at a time.
  kj::Promise<void> reaped();

  int pid() const { return process_->pid; }
  bool is_running() const { return running_; }
  std::int64_t exit_status() const { return exit_status_; }
  int exit_signal() const { return exit_signal_; }

 private:
  net::OwnHandle<uv_process_t> process_;
  bool running_ = true;
  std::int64_t exit_status_ = 0;
  int exit_signal_ = 0;
  net::AsyncSignal reaped_;
};

}  // namespace teletensor::server
