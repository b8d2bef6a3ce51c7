// The C++ library's collectives. Each turns its tensors into a GroupCall, and its outcome back into
// a tensor.

#include <numeric>

#include "client/cpp/collective/registration.h"
#include "client/cpp/devices/remote.h"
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
    if (!discovered) return outcome;
    std::call_once(adopted, [&] {
      Shape shape = outcome.shape;
      if (has_rows) {
        const Shape& rows = outcome.counts;
        shape.insert(shape.begin(),
                     std::accumulate(rows.begin(), rows.end(), std::int64_t{0}, checked_add));
      }
      result = adopt(Internals::state(peer->device), std::move(*discovered),
                     contiguous_layout(outcome.dtype, shape), peer->device.context());
    });
    return outcome;
  }

  std::shared_ptr<PeerState> peer;
  std::shared_ptr<client::OngoingCall> call;
  std::shared_ptr<std::unique_ptr<Buffer>> discovered;  // Null unless the call discovers outputs.
  Tensor result;
  bool has_rows = false;
  bool is_widened = false;
  std::once_flag adopted;
};

namespace {

// Fills in one peer's call.
class Builder {
 public:
  Builder(const Peer& peer, Operation operation) : peer_(peer), group_(peer.state()->group()) {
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
  std::int64_t peers() const { return group_->size(); }

  Rank rank_of(PeerId id) const {
    const std::vector<Entry>& entries = group_->roster().entries;
    const auto found = std::ranges::find(entries, id, &Entry::id);
    if (found != entries.end()) return found - entries.begin();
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
    call_.add_inputs(keep(sent), {1});
    return sent;
  }

  // Its rows, that many for each peer, or as many for each if `rows` is empty.
  Tensor give_rows(const Tensor& tensor, Shape rows) {
    Tensor sent = sendable(tensor);
    if (sent.rank() == 0)
      throw Error(ErrorKind::kValue, describe(sent), " has no axis to split; reshape it");
    rows = group_->split_rows(sent.shape(), sent.size(0), std::move(rows));
    declaration().shape = without_axis(sent.shape(), 0);
    call_.add_inputs(keep(sent), rows);
    return sent;
  }

  // The result is a new tensor like `like`, in that shape, made of that many items from each.
  void take(const Tensor& like, const Shape& shape, const Shape& counts) {
    take_into(allocate(like.device(), like.dtype(), shape), counts);
  }

  void take_into(const Tensor& tensor, const Shape& counts) {
    result = tensor;
    call_.add_outputs(keep(tensor), counts);
  }

  template <class Fill>
  Pending start(const Fill& fill, CallOptions call_options = {}) {
    check_limits();
    if (!declaration().is_pairwise()) declaration().tag = call_options.subject;
    try {
      fill();
    } catch (const Error& error) {
      if (error.kind() >= ErrorKind::kPeer) throw;
      call_ = call_.refused(error);
    }
    call_.in_stream = call_options.in_stream && !declaration().failure;
    call_.reported = !call_.in_stream;
    call_.flushes = true;
    call_.owner = operands_;
    auto pending = std::make_shared<PendingState>();
    pending->peer = peer_.state();
    pending->result = result;
    pending->is_widened = is_widened_ && result.defined();
    if (declaration().discovers_outputs) pending->discovered = memory_to_discover();
    pending->has_rows = declaration().operation == Operation::kAllToAll;
    ongoing = pending->call = group_->start(std::move(call_));
    return Pending(std::move(pending));
  }

  Tensor result;
  std::shared_ptr<client::OngoingCall> ongoing;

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

  bool is_remote() const { return peer_.device().kind() == DeviceKind::kRemote; }

  client::Place keep(const Tensor& tensor) {
    operands_->push_back(tensor);
    const Region region = region_of(tensor);
    if (is_remote()) return place_of(region);
    return {.offset_bytes = region.offset_bytes, .buffer = region.buffer};
  }

  // A server grows a storage that is empty, and a local group asks for one of the right size.
  std::shared_ptr<std::unique_ptr<Buffer>> memory_to_discover() {
    const DevicePointer device = Internals::state(peer_.device());
    auto memory = std::make_shared<std::unique_ptr<Buffer>>();
    if (is_remote()) {
      *memory = device->backend->allocate(device->id, 0);
      call_.discovered = place_of({memory->get()}).storage;
      return memory;
    }
    call_.allocate = [memory, device](std::uint64_t size_bytes) {
      if (size_bytes > 0) *memory = device->backend->allocate(device->id, size_bytes);
      return Region{memory->get(), 0, size_bytes};
    };
    return memory;
  }

  const Peer& peer_;
  std::shared_ptr<client::Group> group_;
  client::GroupCall call_;
  std::shared_ptr<Tensors> operands_ = std::make_shared<Tensors>();
  bool is_widened_ = false;
};

}  // namespace

Tensor detail::widened_for(Reduction reduction, const Tensor& tensor) {
  const DType dtype = client::dtype_for_reducing(reduction, tensor.dtype());
  return dtype == tensor.dtype() ? tensor : tensor.astype(dtype);
}

std::shared_ptr<client::OngoingCall> detail::all_reduce_into(const Peer& peer, const Tensor& from,
                                                             const Tensor& to,
                                                             Reduction reduction) {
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

bool Pending::ready() const { return state_->call->poll().has_value(); }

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
