// Collectives exchange tensors among devices in this process, on one server, or across servers.
// Tensors go from server to server, never through this process.
//
//   std::vector<Peer> peers = register_peers({first, second});
//   Pending a = all_reduce(peers[0], x), b = all_reduce(peers[1], y);
//   Tensor sum = a.wait();
//
// A call returns at once, and runs when its last peer has made it, so one thread can drive all the
// peers, or each can have its own. All must make the same calls in the same order. If they
// disagree, or one's argument is wrong, each gets the same error from `wait` and the group goes on.
// A lost or late peer breaks the group: every call then throws ErrorKind::kPeer, which names that
// peer.
//
// Results are new tensors that autodiff doesn't follow; teletensor/distributed.h has an all-reduce
// that it does. Don't change an input in place until its call has ended.
#pragma once

#include "teletensor/collective_config.h"
#include "teletensor/tensor.h"

namespace teletensor {

namespace detail {
class PeerState;
struct PendingState;
}  // namespace detail

namespace collective {

struct GroupOptions {
  // Peers that register under one name form one group. A device can be in several groups.
  std::string name = "default";
  // How long a peer waits for the others to register, and to make each call. A dead server or a
  // silent link is noticed within 10 seconds whatever this is.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

// A handle, which any thread may use. The peer finishes when its last handle and call are gone.
class TELETENSOR_API Peer {
 public:
  explicit Peer(std::shared_ptr<detail::PeerState> state) : state_(std::move(state)) {}

  PeerId id() const;
  const Device& device() const;
  // Waits until the group has formed. The ids are in rising order, which is the order of the parts
  // of a tensor that is gathered or split.
  std::vector<PeerId> group() const;

  const std::shared_ptr<detail::PeerState>& state() const { return state_; }

 private:
  std::shared_ptr<detail::PeerState> state_;
};

// One peer's share of a call.
// TELETENSOR_API is spelled out, since GCC 12 refuses it beside a standard attribute.
class [[nodiscard, gnu::visibility("default")]] Pending {
 public:
  explicit Pending(std::shared_ptr<detail::PendingState> state) : state_(std::move(state)) {}

  // Whether `wait` would return or throw at once.
  bool ready() const;
  // The result, which is undefined if this peer gets none. It may be called again, also after a
  // Deadline has cut it short. On a Remote device it is a round trip, but holds up no other op.
  Tensor wait() const;
  // Waits. For all_to_all: how many of the result's rows came from each peer.
  Shape received_rows() const;

 private:
  std::shared_ptr<detail::PendingState> state_;
};

// Host and Capture devices have no collectives.
TELETENSOR_API bool is_available(const Device& device);

// A config for each device, for a group of just those. It has the strategies of `base`. For Remote
// devices the four global fields are filled in, with the first one's server as the rendezvous.
TELETENSOR_API std::vector<CollectiveConfig> configs_for(const std::vector<Device>& devices,
                                                         const CollectiveConfig& base = {});

// Returns at once. The peer's first call waits until the whole group has registered.
TELETENSOR_API Peer register_peer(PeerId id, const Device& device,
                                  const CollectiveConfig& config = {},
                                  const GroupOptions& options = {});
// Registers a whole group, with the ids 0, 1 and so on, and waits until it has formed.
TELETENSOR_API std::vector<Peer> register_peers(const std::vector<Device>& devices,
                                                const CollectiveConfig& base = {},
                                                const GroupOptions& options = {});

// Waits for the peer's calls so far, and leaves. The others can still send to each other, and the
// group's name is free for a new group.
TELETENSOR_API void finish(const Peer& peer);
// Drops every peer of this process at once. Their unfinished calls fail, and their groups break.
TELETENSOR_API void reset();

// Every peer gets the same bits. A mean divides once, by the number of peers in all.
TELETENSOR_API Pending all_reduce(const Peer& peer, const Tensor& tensor,
                                  Reduction reduction = Reduction::kSum);
// Only the root gets a result.
TELETENSOR_API Pending reduce(const Peer& peer, const Tensor& tensor, Reduction reduction,
                              PeerId root);

// Exactly one peer passes a tensor, and gets that back. The others pass their device, and learn the
// shape and dtype.
TELETENSOR_API Pending broadcast(const Peer& peer, const Tensor& tensor);
TELETENSOR_API Pending broadcast(const Peer& peer, const Device& device);

// Concatenates the peers' tensors along the first axis, which a rank of 0 gains.
TELETENSOR_API Pending all_gather(const Peer& peer, const Tensor& tensor);
// Reduces, and gives each peer an equal part of the first axis.
TELETENSOR_API Pending reduce_scatter(const Peer& peer, const Tensor& tensor,
                                      Reduction reduction = Reduction::kSum);
// Splits the first axis into that many rows for each peer, or evenly if `rows` is empty. The result
// is what each peer has sent to this one, concatenated.
TELETENSOR_API Pending all_to_all(const Peer& peer, const Tensor& tensor, const Shape& rows = {});

// A send ends only once it is being received. Those with the same two peers and tag match in order,
// apart from all other calls. The receiver learns the shape and dtype.
TELETENSOR_API Pending send(const Peer& peer, const Tensor& tensor, PeerId to,
                            std::uint32_t tag = 0);
TELETENSOR_API Pending recv(const Peer& peer, PeerId from, std::uint32_t tag = 0);

TELETENSOR_API Pending barrier(const Peer& peer);

}  // namespace collective
}  // namespace teletensor
