// A communicator is one peer's handle on a group that has formed, whether its device is in this
// process or on a server. Any thread may use one.
#pragma once

#include "client/connection/stream.h"
#include "client/cpp/state.h"
#include "shared/collective/runner.h"

namespace teletensor::detail {

struct CallRequest {
  collective::Declaration declaration;
  collective::Operands operands;
  std::vector<Tensor> owners;  // Of the operands' memory.
  // On a server, its failure is then like an op's, and `wait` doesn't wait: its outputs can be used
  // at once. All the peers in this process must have made the call by then.
  bool in_stream = false;
};

class OngoingCall {
 public:
  virtual ~OngoingCall() = default;

  virtual bool has_ended() = 0;
  // Throws only if the wait is cut short.
  virtual client::Outcome wait() = 0;

  // The outputs that the call has discovered, once it has ended.
  std::unique_ptr<Buffer> discovered;
};

class Communicator {
 public:
  // Leaves, without waiting.
  virtual ~Communicator() = default;

  // Throws if the peers can't be linked.
  virtual void wait_until_joined() = 0;
  virtual std::shared_ptr<OngoingCall> start(CallRequest call) = 0;
  virtual void leave() = 0;
  // `why` completes a sentence about this peer.
  virtual void abort(const std::string& why) = 0;
  virtual std::optional<Error> failure() = 0;
};

std::shared_ptr<Communicator> remote_communicator(const DevicePointer& device,
                                                  const collective::Roster& roster,
                                                  collective::Rank rank);

// For a whole group in this process, by rank. A call runs on the thread of its last peer.
std::vector<std::shared_ptr<Communicator>> local_communicators(
    const std::vector<DevicePointer>& devices, const collective::Roster& roster);

}  // namespace teletensor::detail
