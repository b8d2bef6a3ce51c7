// These are the members of one group that are in this process. Messages among them go through a
// queue here, and the rest to another link. It is for one thread at a time.
#pragma once

#include "shared/collective/member.h"

namespace teletensor::collective {

class LocalMembers final : private Fabric {
 public:
  // `remote` may be null if every peer is here.
  LocalMembers(Roster roster, const std::map<Rank, Backend*>& backends, Fabric* remote);

  const Roster& roster() const { return roster_; }
  std::map<Rank, Member>& all() { return members_; }

  // Delivers a few milliseconds' worth of the queue, and says whether there is more. Call it after
  // any call of a member.
  bool deliver_some();

 private:
  void send(const Header& header, std::string_view payload) override;
  bool has_room(Rank to) override;

  Roster roster_;
  Nodes nodes_;
  Fabric* remote_;
  std::vector<bool> is_here_;
  std::deque<std::pair<Header, std::string>> queue_;
  std::size_t queued_bytes_ = 0;
  bool was_full_ = false;
  std::map<Rank, Member> members_;
};

}  // namespace teletensor::collective
