// From tensors to a call's declaration and memory, and back.

#include <numeric>

#include "client/cpp/collective/registration.h"
#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"

namespace teletensor {

using namespace detail;
using namespace collective;

struct detail::PendingState {
  client::Outcome wait() {
    client::Outcome outcome = call->wait();
    if (outcome.failure) throw Error(*outcome.failure);
    if (is_widened) std::call_once(adopted, [&] { result = result.astype(DType::kF16); });
    if (!discovers_outputs) return outcome;
    std::call_once(adopted, [&] {
      Shape shape = outcome.shape;
      if (has_rows) {
        const Shape& rows = outcome.counts;
        shape.insert(shape.begin(),
                     std::accumulate(rows.begin(), rows.end(), std::int64_t{0}, checked_add));
      }
      result = adopt(Internals::state(peer->device), std::move(call->discovered),
                     contiguous_layout(outcome.dtype, shape), peer->device.context());
    });
    return outcome;
  }

  std::shared_ptr<PeerState> peer;
  std::shared_ptr<OngoingCall> call;
  Tensor result;
  bool discovers_outputs = false;
  bool has_rows = false;
  bool is_widened = false;
  std::once_flag adopted;
};

namespace {

// Fills in one peer's call.
class Builder {
 public:
  Builder(const Peer& peer, Operation operation)
      : peer_(peer), membership_(peer.state()->membership()) {
    const CollectiveConfig& config = peer.state()->config;
    Declaration& declared = declaration();
    declared.operation = operation;
    if (operation == Operation::kAllReduce) {
      declared.local = config.local_all_reduce_strategy;
      declared.global = config.global_all_reduce_strategy;
    } else if (operation == Operation::kReduce) {
      declared.local = config.local_reduce_strategy;
      declared.global = config.global_reduce_strategy;
    } else if (operation == Operation::kBroadcast) {
      declared.local = config.local_broadcast_strategy;
      declared.global = config.global_broadcast_strategy;
    }
  }

  Declaration& declaration() { return call_.declaration; }
  std::int64_t peers() const { return std::ssize(membership_->ids); }

  Rank rank_of(PeerId id) const {
    const auto found = std::ranges::find(membership_->ids, id);
    if (found != membership_->ids.end()) return found - membership_->ids.begin();
    throw Error(ErrorKind::kValue, "there is no peer ", id, " in the group");
  }

  void require_own(const Device& device) const {
    if (device == peer_.device()) return;
    throw Error(ErrorKind::kValue, "it was given ", device, ", but the peer's device is ",
                peer_.device(), "; move the tensor with to_device");
  }

  // The whole tensor as one item. Returns it as it is sent.
  Tensor give(const Tensor& tensor) {
    Tensor sent = sendable(tensor);
    declaration().shape = sent.shape();
    add(sent, {1}, declaration().inputs, call_.operands.inputs);
    return sent;
  }

  // Its rows, that many for each peer, or as many for each if `rows` is empty.
  Tensor give_rows(const Tensor& tensor, Shape rows) {
    Tensor sent = sendable(tensor);
    if (sent.rank() == 0)
      throw Error(ErrorKind::kValue, describe(sent), " has no axis to split; reshape it");
    if (rows.empty()) {
      if (sent.size(0) % peers() != 0) {
        throw Error(ErrorKind::kValue, "the first axis of ", describe(sent),
                    " doesn't divide among ", peers(), " peers; pad it");
      }
      rows.assign(peers(), sent.size(0) / peers());
    }
    if (std::ssize(rows) != peers() || std::ranges::min(rows) < 0 ||
        std::accumulate(rows.begin(), rows.end(), std::int64_t{0}, checked_add) != sent.size(0)) {
      throw Error(ErrorKind::kValue, "the rows ", format_list(rows), " don't split ",
                  describe(sent), " among ", peers(),
                  " peers; give a count for each, and make them add up");
    }
    declaration().shape = without_axis(sent.shape(), 0);
    add(sent, rows, declaration().inputs, call_.operands.inputs);
    return sent;
  }

  // The result is a new tensor like `like`, in that shape, made of that many items from each.
  void take(const Tensor& like, const Shape& shape, const Shape& counts) {
    take_into(allocate(like.device(), like.dtype(), shape), counts);
  }

  void take_into(const Tensor& tensor, const Shape& counts) {
    result = tensor;
    add(tensor, counts, declaration().outputs, call_.operands.outputs);
  }

  // A peer whose own arguments are wrong still makes the call, so that it fails for all.
  template <class Fill>
  Pending start(const Fill& fill, CallOptions call_options = {}) {
    check_limits();
    if (!declaration().is_pairwise()) declaration().tag = call_options.subject;
    try {
      fill();
    } catch (const Error& error) {
      if (error.kind() >= ErrorKind::kPeer) throw;
      const Declaration& asked = declaration();
      call_ = {
          {.operation = asked.operation, .root = asked.root, .tag = asked.tag, .failure = error}};
    }
    call_.in_stream = call_options.in_stream && !declaration().failure;
    auto pending = std::make_shared<PendingState>();
    pending->peer = peer_.state();
    pending->result = result;
    pending->is_widened = is_widened_ && result.defined();
    pending->discovers_outputs = declaration().discovers_outputs;
    pending->has_rows = declaration().operation == Operation::kAllToAll;
    ongoing = pending->call = membership_->communicator->start(std::move(call_));
    return Pending(std::move(pending));
  }

  Tensor result;
  std::shared_ptr<OngoingCall> ongoing;

 private:
  Tensor sendable(const Tensor& tensor) {
    require_own(tensor.device());
    if (tensor.is_quantized()) {
      throw Error(ErrorKind::kType, "it can't take ", describe(tensor),
                  "; dequantize it, or send its quantized_parts");
    }
    const Tensor sent = widened_for(declaration().reduction, tensor.detach());
    is_widened_ = sent.dtype() != tensor.dtype();
    declaration().dtype = sent.dtype();
    return sent.contiguous();
  }

  void add(const Tensor& tensor, const Shape& counts, Shape& declared,
           std::vector<Region>& regions) {
    call_.owners.push_back(tensor);
    declared = counts;
    Region next = region_of(tensor);
    for (const std::int64_t count : counts) {
      next.size_bytes = count * declaration().item_bytes();
      regions.push_back(next);
      next.offset_bytes += next.size_bytes;
    }
  }

  const Peer& peer_;
  std::shared_ptr<const Membership> membership_;
  CallRequest call_;
  bool is_widened_ = false;
};

}  // namespace

Tensor detail::widened_for(Reduction reduction, const Tensor& tensor) {
  return reduction == Reduction::kMean && tensor.dtype() == DType::kF16 ? tensor.astype(DType::kF32)
                                                                        : tensor;
}

std::shared_ptr<OngoingCall> detail::all_reduce_into(const Peer& peer, const Tensor& from,
                                                     const Tensor& to, Reduction reduction) {
  Builder call(peer, Operation::kAllReduce);
  const auto fill = [&] {
    call.declaration().reduction = reduction;
    call.give(from);
    call.take_into(to, {1});
  };
  (void)call.start(fill, {.in_stream = true});
  return call.ongoing;
}

Pending detail::all_gather(const Peer& peer, const Tensor& tensor, CallOptions call_options) {
  Builder call(peer, Operation::kAllGather);
  const auto fill = [&] {
    const Tensor sent = call.give(tensor);
    Shape shape = at_least_1d(sent).shape();
    shape[0] = checked_multiply(shape[0], call.peers());
    call.take(sent, shape, Shape(call.peers(), 1));
  };
  return call.start(fill, call_options);
}

Pending detail::reduce_scatter(const Peer& peer, const Tensor& tensor, CallOptions call_options,
                               Reduction reduction) {
  Builder call(peer, Operation::kReduceScatter);
  const auto fill = [&] {
    call.declaration().reduction = reduction;
    const Tensor sent = call.give_rows(tensor, {});
    const std::int64_t rows = sent.size(0) / call.peers();
    call.take(sent, with_axis(sent.shape(), 0, rows), {rows});
  };
  return call.start(fill, call_options);
}

Pending detail::all_to_all(const Peer& peer, const Tensor& tensor, const Shape& leaving,
                           const Shape& arriving, CallOptions call_options) {
  Builder call(peer, Operation::kAllToAll);
  const auto fill = [&] {
    const Tensor sent = call.give_rows(tensor, leaving);
    call.take(sent, with_axis(sent.shape(), 0, std::reduce(arriving.begin(), arriving.end())),
              arriving);
  };
  return call.start(fill, call_options);
}

Pending detail::fail_for_all(const Peer& peer, std::string_view why) {
  return Builder(peer, Operation::kBarrier).start([&] { throw Error(ErrorKind::kRuntime, why); });
}

namespace collective {

bool Pending::ready() const { return state_->call->has_ended(); }

Tensor Pending::wait() const {
  state_->wait();
  return state_->result;
}

Shape Pending::received_rows() const {
  Shape counts = state_->wait().counts;
  require(state_->has_rows, "received_rows", "only an all_to_all has them");
  return counts;
}

Pending all_reduce(const Peer& peer, const Tensor& tensor, Reduction reduction) {
  Builder call(peer, Operation::kAllReduce);
  return call.start([&] {
    call.declaration().reduction = reduction;
    call.take(call.give(tensor), tensor.shape(), {1});
  });
}

Pending reduce(const Peer& peer, const Tensor& tensor, Reduction reduction, PeerId root) {
  Builder call(peer, Operation::kReduce);
  return call.start([&] {
    call.declaration().reduction = reduction;
    call.declaration().root = call.rank_of(root);
    const Tensor sent = call.give(tensor);
    if (root == peer.id()) call.take(sent, sent.shape(), {1});
  });
}

Pending broadcast(const Peer& peer, const Tensor& tensor) {
  Builder call(peer, Operation::kBroadcast);
  return call.start([&] { call.result = call.give(tensor); });
}

Pending broadcast(const Peer& peer, const Device& device) {
  Builder call(peer, Operation::kBroadcast);
  return call.start([&] {
    call.require_own(device);
    call.declaration().discovers_outputs = true;
  });
}

Pending all_gather(const Peer& peer, const Tensor& tensor) {
  return detail::all_gather(peer, tensor, {});
}

Pending reduce_scatter(const Peer& peer, const Tensor& tensor, Reduction reduction) {
  return detail::reduce_scatter(peer, tensor, {}, reduction);
}

Pending all_to_all(const Peer& peer, const Tensor& tensor, const Shape& rows) {
  Builder call(peer, Operation::kAllToAll);
  return call.start([&] {
    call.give_rows(tensor, rows);
    call.declaration().discovers_outputs = true;
  });
}

Pending send(const Peer& peer, const Tensor& tensor, PeerId to, std::uint32_t tag) {
  Builder call(peer, Operation::kSend);
  return call.start([&] {
    call.declaration().root = call.rank_of(to);
    call.declaration().tag = tag;
    call.give(tensor);
  });
}

Pending recv(const Peer& peer, PeerId from, std::uint32_t tag) {
  Builder call(peer, Operation::kReceive);
  return call.start([&] {
    call.declaration().root = call.rank_of(from);
    call.declaration().tag = tag;
    call.declaration().discovers_outputs = true;
  });
}

Pending barrier(const Peer& peer) {
  return Builder(peer, Operation::kBarrier).start([] {});
}

}  // namespace collective
}  // namespace teletensor
