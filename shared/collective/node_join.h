// This is how the peers of one node start their backend's own collective, such as an NCCL
// communicator. The first rank invites the others, and each tells the others whether it has joined.
// So all reach the same verdict, and if any has failed they all go on with the schedules. It is for
// one thread at a time.
#pragma once

#include "shared/collective/exchange.h"

namespace teletensor::collective {

class NodeJoin {
 public:
  explicit NodeJoin(RankContext& context) : context_(context) {}

  // For a call that the node's peers have agreed to make with that collective, which has waited
  // that long. Returns whether the verdict is in.
  bool advance(std::chrono::milliseconds waited);
  // For an invitation, or another peer's word on its joining.
  void receive(const Header& header, std::string_view payload);

  // Why the node does without. The context then has no such collective any more.
  const std::optional<std::string>& failure() const { return failure_; }

 private:
  void tell_node(Header::Kind kind, std::string_view payload);
  void give_up(std::string why);

  RankContext& context_;
  bool invited_ = false;
  std::set<Rank> joined_;
  std::optional<std::string> failure_;
};

}  // namespace teletensor::collective
