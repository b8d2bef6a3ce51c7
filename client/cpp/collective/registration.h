// A peer of the C++ library is registered under a group's name, and gets its Group once all the
// others have registered too. Any thread may use it.
#pragma once

#include <condition_variable>
#include <thread>

#include "client/cpp/state.h"
#include "client/group/group.h"
#include "teletensor/collective.h"

namespace teletensor::detail {

class PeerState {
 public:
  PeerState(collective::PeerId peer_id, Device on, collective::CollectiveConfig settings,
            collective::GroupOptions wanted)
      : id(peer_id),
        device(std::move(on)),
        config(std::move(settings)),
        options(std::move(wanted)) {}
  ~PeerState();

  // Waits until the group has formed and its peers are linked.
  std::shared_ptr<client::Group> group();
  // Why the group is of no more use, if that is known.
  std::optional<Error> failure();
  bool has_joined();

  // For the registry.
  void join(std::shared_ptr<client::Group> formed);
  void go_to_rendezvous(const collective::Entry& entry);
  // From now on `group` throws this. Returns the group that the peer had, if any.
  std::shared_ptr<client::Group> end(const Error& why);

  const collective::PeerId id;
  const Device device;
  const collective::CollectiveConfig config;
  const collective::GroupOptions options;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<client::Group> group_;
  std::optional<Error> failure_;
  std::atomic<bool> ended_ = false;
  std::thread meeting_;
};

// The tensor in the dtype that it is reduced in.
Tensor widened_for(collective::Reduction reduction, const Tensor& tensor);

// Starts an all-reduce of one contiguous tensor into another, as part of a server's stream.
std::shared_ptr<client::OngoingCall> all_reduce_into(const collective::Peer& peer,
                                                     const Tensor& from, const Tensor& to,
                                                     collective::Reduction reduction);

// How the library makes a call of its own.
struct CallOptions {
  bool in_stream = false;     // As in client::GroupCall.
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
