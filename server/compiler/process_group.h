// A ProcessGroup is a child process and all that it starts, which are measured and ended as one.
// It forks, so its caller must have no other thread at work.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/compiler/message_stream.h"

namespace teletensor::server {

class ProcessGroup {
 public:
  struct Use {
    std::uint64_t memory_bytes = 0;
    std::size_t processes = 0;
  };

  // The child calls `prepare`, and then runs the command with a socket as its standard input and no
  // other descriptor of ours. If either fails, its one message is the reason.
  ProcessGroup(std::vector<std::string> command, const std::function<void()>& prepare);
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup() { end(); }

  MessageStream& stream() { return stream_; }
  Use use() const;
  // Kills what is left, and says how the first process ended.
  std::string end();

 private:
  ProcessGroup(std::pair<Descriptor, Descriptor> sockets, std::vector<std::string> command,
               const std::function<void()>& prepare);

  MessageStream stream_;
  pid_t leader_ = 0;
  std::string ending_;
};

}  // namespace teletensor::server
