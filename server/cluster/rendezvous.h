// The Rendezvous is where the peers of a group of several nodes find each other, as `Gate.meet` in
// the schema describes it. It lives in the supervisor, and forgets a group once it has handed out
// the roster.
#pragma once

#include <set>
#include <variant>

#include "shared/collective/roster.h"
#include "shared/net/event_loop.h"

namespace teletensor::server {

class Rendezvous {
 public:
  using Verdict = std::variant<collective::Roster, Error>;
  using Result = std::shared_ptr<const Verdict>;

  explicit Rendezvous(net::EventLoop& loop) : loop_(loop) {}

  // Dropping the promise withdraws the entry. Throws if the call is over a limit.
  kj::Promise<Result> meet(const std::string& user, const std::string& group,
                           const collective::Entry& entry,
                           const collective::CollectiveConfig& config,
                           std::chrono::milliseconds timeout);

 private:
  using Name = std::pair<std::string, std::string>;  // The user's, and the group's.

  struct Meeting {
    collective::Assembly assembly;
    std::map<collective::PeerId, kj::Own<kj::PromiseFulfiller<Result>>> waiting;
  };

  // For the peers that come too late to a meeting that a conflict has ended.
  struct Notice {
    Error failure;
    std::set<collective::PeerId> told;
    std::chrono::steady_clock::time_point expiry;
  };

  std::optional<Error> notice_for(const Name& name, collective::PeerId id);
  Result conclude(const Name& name, Verdict verdict);
  void withdraw(const Name& name, collective::PeerId id);

  net::EventLoop& loop_;
  std::map<Name, Meeting> meetings_;
  std::map<Name, Notice> notices_;
};

}  // namespace teletensor::server
