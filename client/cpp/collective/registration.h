// A peer, from its registration to its end. Any thread may use it.
#pragma once

#include <condition_variable>
#include <thread>

#include "client/cpp/collective/communicator.h"
#include "teletensor/collective.h"

namespace teletensor::detail {

// A peer's part in a group that has formed.
struct Membership {
  std::shared_ptr<Communicator> communicator;
  std::vector<collective::PeerId> ids;  // By rank.
  bool shares_session = false;          // With another peer of the group.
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
  bool has_joined();

  // For the registry.
  void join(const collective::Roster& roster, std::shared_ptr<Communicator> communicator);
  void go_to_rendezvous(const collective::Entry& entry);
  // From now on `membership` throws this. Returns the communicator that the peer had, if any.
  std::shared_ptr<Communicator> end(const Error& why);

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

// A float16 mean is taken in float32, since the sum could overflow where the mean does not.
Tensor widened_for(collective::Reduction reduction, const Tensor& tensor);

// Starts an all-reduce of one contiguous tensor into another, as part of a server's stream.
std::shared_ptr<OngoingCall> all_reduce_into(const collective::Peer& peer, const Tensor& from,
                                             const Tensor& to, collective::Reduction reduction);

// How the library makes a call of its own.
struct CallOptions {
  bool in_stream = false;     // As in CallRequest.
  std::uint32_t subject = 0;  // The peers must agree on it.
};

collective::Pending all_gather(const collective::Peer& peer, const Tensor& tensor,
                               CallOptions call_options);
collective::Pending reduce_scatter(const collective::Peer& peer, const Tensor& tensor,
                                   CallOptions call_options,
                                   collective::Reduction reduction = collective::Reduction::kSum);
// For a peer that knows how many rows will come from each.
collective::Pending all_to_all(const collective::Peer& peer, const Tensor& tensor,
                               const Shape& leaving, const Shape& arriving,
                               CallOptions call_options);
// In place of the peer's next call, which then fails for all with that cause.
collective::Pending fail_for_all(const collective::Peer& peer, std::string_view why);

// Registers a group of just those devices, under a new name that starts with `purpose`. It takes
// only the strategies from the config.
std::vector<collective::Peer> register_new_group(std::string_view purpose,
                                                 const std::vector<Device>& devices,
                                                 collective::CollectiveConfig config,
                                                 std::chrono::milliseconds timeout);

// Throws unless the device has collectives.
void require_collectives(std::string_view op, const Device& device);

}  // namespace teletensor::detail
