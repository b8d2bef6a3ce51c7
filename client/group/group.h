// A Group is one peer's handle on a group that has formed, as a communicator is in NCCL. Every
// collective that a client makes goes through one: the C++ library's own, those of its replicas and
// shards, those of `torch.distributed`, and the copies between sessions.
//
// A RemoteGroup's peer is a device on a server. The C++ library also has groups of this process's
// own devices. Any thread may use a Group.
#pragma once

#include "client/connection/stream.h"
#include "client/group/group_call.h"
#include "shared/tensor/shape.h"

namespace teletensor::client {

// A call that has been started.
class OngoingCall {
 public:
  using Clock = std::chrono::steady_clock;

  virtual ~OngoingCall() = default;

  // These two give nothing until the call has ended. The second waits for that until the deadline,
  // and throws only if its wait is cut short.
  virtual std::optional<Outcome> poll() = 0;
  virtual std::optional<Outcome> wait_until(Clock::time_point deadline) = 0;

  Outcome wait() { return wait_until(Clock::time_point::max()).value_or(Outcome()); }
};

class Group {
 public:
  Group(std::shared_ptr<const collective::Roster> roster, collective::Rank rank)
      : roster_(std::move(roster)), rank_(rank) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  // Leaves, without waiting.
  virtual ~Group() = default;

  const collective::Roster& roster() const { return *roster_; }
  collective::Rank rank() const { return rank_; }
  std::int64_t size() const { return roster_->size(); }

  // How many of a tensor's `total` rows go to each peer: those given, or else equal parts. The
  // shape is for the error.
  Shape split_rows(Sizes shape, std::int64_t total, Shape rows) const;

  // Waits until the peer has links to all the others, and throws why it never will.
  virtual void wait_until_joined() = 0;
  virtual std::shared_ptr<OngoingCall> start(GroupCall call) = 0;
  // Waits until the peer's calls have ended, and the others have all that it has sent.
  virtual void leave() = 0;
  // `why` completes a sentence about this peer.
  virtual void abort(const std::string& why) = 0;
  // Why the group is broken, if this client has heard that it is.
  virtual std::optional<Error> failure() const = 0;

 private:
  std::shared_ptr<const collective::Roster> roster_;
  collective::Rank rank_;
};

}  // namespace teletensor::client
