// A peer, from its registration to its end. Any thread may use it.
#pragma once

#include <condition_variable>
#include <thread>

#include "client/cpp/collective/seats.h"
#include "teletensor/collective.h"

namespace teletensor::detail {

// A peer's part in a group that has formed.
struct Membership {
  std::shared_ptr<Seat> seat;
  std::vector<collective::PeerId> ids;  // By rank.
};

class PeerState {
 public:
  PeerState(collective::PeerId peer_id, Device on, collective::CollectiveConfig settings,
            collective::GroupOptions group)
      : id(peer_id),
        device(std::move(on)),
        config(std::move(settings)),
        options(std::move(group)) {}
  ~PeerState();

  // Waits until the group has formed and its peers are linked.
  std::shared_ptr<const Membership> membership();
  // Why the group is of no more use, if that is known.
  std::optional<Error> failure();
  bool is_seated();

  // For the registry.
  void seat(const collective::Roster& roster, std::shared_ptr<Seat> seat);
  void go_to_rendezvous(const collective::Entry& entry);
  // From now on `membership` throws this. Returns the seat that the peer had, if any.
  std::shared_ptr<Seat> end(const Error& why);

  const collective::PeerId id;
  const Device device;
  const collective::CollectiveConfig config;
  const collective::GroupOptions options;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<const Membership> membership_;
  std::optional<Error> failure_;
  std::atomic<bool> ended_ = false;
  std::thread meeting_;
};

// Starts an all-reduce of one contiguous tensor into another, as part of a server's stream.
std::shared_ptr<OngoingCall> all_reduce_into(const collective::Peer& peer, const Tensor& from,
                                             const Tensor& to, collective::Reduction reduction);

// Throws unless the device has collectives.
void require_collectives(std::string_view op, const Device& device);

}  // namespace teletensor::detail
