#include "client/python/device/process_group.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "client/python/device/copy.h"
#include "client/python/device/python.h"
#include "client/python/device/storages.h"
#include "client/python/device/work.h"
#include "shared/backends/libtorch/types.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

using at::Tensor;
using collective::Operation;
using collective::Reduction;
using Tensors = std::vector<Tensor>;
using Handle = c10::intrusive_ptr<c10d::Work>;
using Works = std::vector<c10::intrusive_ptr<Work>>;

Reduction reduction_of(const c10d::ReduceOp& op) {
  constexpr std::array kByOp = {Reduction::kSum, Reduction::kMean, Reduction::kProduct,
                                Reduction::kMin, Reduction::kMax,  Reduction::kAnd,
                                Reduction::kOr,  Reduction::kXor};
  if (op.op_ < kByOp.size()) return kByOp[op.op_];
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM && op.supplement_) return Reduction::kSum;
  throw Error(ErrorKind::kValue, "it has no reduction, or PREMUL_SUM has no factor");
}

template <class Item>
Item& only(std::vector<Item>& items) {
  if (items.size() == 1) return items.front();
  throw Error(ErrorKind::kValue, "a rank passes one tensor, or one list, not ", items.size());
}

// One call's tensors and declaration. Lengths are in elements, as with NCCL and Gloo: the ranks'
// shapes need not agree.
class Call {
 public:
  Call(const client::Connection& connection, Work& work, int ranks)
      : connection_(connection), work_(work), ranks_(ranks) {}

  void reduce_with(const c10d::ReduceOp& op) {
    request.declaration.reduction = reduction_of(op);
    if (op.op_ == c10d::ReduceOp::PREMUL_SUM)
      factor_ = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  }

  void with_rank(std::int64_t rank) {
    if (rank < 0 || rank >= ranks_)
      throw Error(ErrorKind::kValue, "there is no rank ", rank, " in a group of ", ranks_);
    request.declaration.root = rank;
  }

  // The tensor is in parts of those lengths, or else whole.
  void input(const Tensor& tensor, const Shape& lengths = {}) {
    add(plain(tensor), lengths, request.declaration.inputs, request.inputs);
  }

  void output(const Tensor& tensor, const Shape& lengths = {}) {
    check(tensor);
    const Tensor written = is_plain(tensor) ? tensor : stand_in_for(tensor);
    add_output(tensor, written, lengths);
  }

  void in_place(const Tensor& tensor) {
    const Tensor both = plain(tensor);
    add(both, {}, request.declaration.inputs, request.inputs);
    add_output(tensor, both, {});
  }

  void inputs(const Tensors& tensors) {
    require_one_per_rank(tensors);
    for (const Tensor& tensor : tensors) input(tensor);
  }

  void outputs(const Tensors& tensors) {
    require_one_per_rank(tensors);
    for (const Tensor& tensor : tensors) output(tensor);
  }

  // The lengths of that many rows for each rank, or of equal parts if there are none.
  Shape split(const Tensor& tensor, Shape rows = {}) const {
    const std::int64_t total = rows.empty() || tensor.dim() == 0 ? tensor.numel() : tensor.size(0);
    const bool even = rows.empty();
    if (even) rows.assign(ranks_, total / ranks_);
    if (std::ssize(rows) != ranks_ || std::ranges::min(rows) < 0 ||
        std::ranges::max(rows) > total ||
        std::accumulate(rows.begin(), rows.end(), std::int64_t{0}) != total) {
      throw Error(ErrorKind::kValue, "a tensor of ", format_list(tensor.sizes()),
                  " can't be split ", even ? "evenly" : "into the rows " + format_list(rows),
                  " among ", ranks_, " ranks");
    }
    for (std::int64_t& count : rows) count *= total == 0 ? 0 : tensor.numel() / total;
    return rows;
  }

  client::PeerCall request;

 private:
  // A float16 mean is taken in float32, since the sum could overflow where the mean does not.
  at::ScalarType wire_dtype(const Tensor& tensor) const {
    const bool widens =
        request.declaration.reduction == Reduction::kMean && tensor.scalar_type() == at::kHalf;
    return widens ? at::kFloat : tensor.scalar_type();
  }

  bool is_plain(const Tensor& tensor) const {
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
           wire_dtype(tensor) == tensor.scalar_type();
  }

  Tensor stand_in_for(const Tensor& tensor) const {
    return at::empty(tensor.sizes(), tensor.options().dtype(wire_dtype(tensor)));
  }

  void require_one_per_rank(const Tensors& tensors) const {
    if (std::ssize(tensors) == ranks_) return;
    throw Error(ErrorKind::kValue, "it needs a tensor for each of the ", ranks_, " ranks, not ",
                tensors.size());
  }

  void check(const Tensor& tensor) {
    if (!tensor.is_privateuseone() || tensor.layout() != at::kStrided ||
        remote_storage(tensor.storage()).device->connection.get() != &connection_) {
      throw Error(ErrorKind::kValue, "the tensor on ", tensor.device(),
                  " is not a dense one of this rank's session with ", connection_.link().endpoint,
                  "; move it, or call torch.remote.set_device before making the group");
    }
    const DType dtype = libtorch::from_aten(wire_dtype(tensor));
    if (!kept_.empty() && dtype != request.declaration.dtype) {
      throw Error(ErrorKind::kType, "its tensors must have one dtype, not ",
                  request.declaration.dtype, " and ", dtype);
    }
    request.declaration.dtype = dtype;
  }

  Tensor plain(const Tensor& tensor) {
    check(tensor);
    if (factor_ == nullptr) return is_plain(tensor) ? tensor : stand_in_for(tensor).copy_(tensor);
    if (!tensor.is_floating_point())
      throw Error(ErrorKind::kType, "PREMUL_SUM needs floats, not ", request.declaration.dtype);
    Tensor scaled = stand_in_for(tensor).copy_(tensor);
    const Tensor& factor = factor_->tensor_factor;
    return factor.defined() ? scaled.mul_(factor.reshape({})) : scaled.mul_(factor_->double_factor);
  }

  void add_output(const Tensor& tensor, const Tensor& written, const Shape& lengths) {
    if (!written.is_same(tensor)) work_.staged.push_back({tensor, written});
    // A staged result arrives only at the wait.
    remote_storage(tensor.storage()).known.note_write();
    remote_storage(written.storage()).known.note_write();
    work_.results.push_back(tensor);
    add(written, lengths, request.declaration.outputs, request.outputs);
  }

  void add(const Tensor& tensor, const Shape& lengths, Shape& counts,
           std::vector<client::Place>& places) {
    kept_.push_back(tensor);
    client::Place next = place_of(tensor);
    for (const std::int64_t length : lengths.empty() ? Shape{tensor.numel()} : lengths) {
      counts.push_back(length);
      places.push_back(next);
      next.offset_bytes += length * tensor.itemsize();
    }
  }

  const client::Connection& connection_;
  Work& work_;
  int ranks_;
  const c10d::NCCLPreMulSumSupplement* factor_ = nullptr;
  Tensors kept_;  // Until the request is in the stream, ahead of their release.
};

// A rank's membership, which the process's exit must also be able to end.
struct Communicator {
  Communicator(std::shared_ptr<client::Connection> session, const collective::Roster& roster,
               int rank)
      : connection(std::move(session)), peer(connection, roster, rank) {}

  void leave() {
    if (in_forked_child() || connection->stream().ended()) return;
    try {
      connection->stream().await(*peer.leave());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its server is gone or silent
    }
  }

  std::shared_ptr<client::Connection> connection;
  client::Peer peer;
};

// Guarded by the GIL.
std::vector<std::weak_ptr<Communicator>>& all_communicators() {
  static auto* const communicators = new std::vector<std::weak_ptr<Communicator>>;
  return *communicators;
}

// NOLINTBEGIN(readability-identifier-naming): PyTorch's names
class ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(std::shared_ptr<Communicator> communicator, int rank, int size,
               std::chrono::milliseconds timeout)
      : Backend(rank, size),
        communicator_(std::move(communicator)),
        options_(c10::make_intrusive<Options>("teletensor", timeout)) {
    init();
  }

  const std::string getBackendName() const override { return "teletensor"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void shutdown() override {
    if (!in_forked_child())
      deliver_staged_results(*communicator_->connection, /*with_receives=*/true);
    communicator_->leave();
  }

  // Calls never wait for each other, so there is nothing to merge but their results.
  void startCoalescing() override { coalesced_.emplace(); }

  Handle endCoalescing() override {
    auto all = c10::make_intrusive<Work>(communicator_->connection, rank_, c10d::OpType::COALESCED);
    for (const auto& work : std::exchange(coalesced_, std::nullopt).value_or(Works())) {
      std::ranges::copy(work->reports, std::back_inserter(all->reports));
      std::ranges::copy(work->results, std::back_inserter(all->results));
      all->parts.push_back(work);
    }
    return all;
  }

  void abort() override { communicator_->peer.abort("aborted its process group"); }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start(Operation::kAllReduce, c10d::OpType::ALLREDUCE, options.asyncOp, tensors.size(),
                 [&](Call& call, std::size_t i) {
                   call.reduce_with(options.reduceOp);
                   call.in_place(tensors[i]);
                 });
  }

  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start(
        Operation::kReduce, c10d::OpType::REDUCE, options.asyncOp,
        [&](Call& call) {
          call.reduce_with(options.reduceOp);
          call.with_rank(options.rootRank);
          options.rootRank == rank_ ? call.in_place(only(tensors)) : call.input(only(tensors));
        },
        tensors);
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start(
        Operation::kBroadcast, c10d::OpType::BROADCAST, options.asyncOp,
        [&](Call& call) {
          call.with_rank(options.rootRank);
          options.rootRank == rank_ ? call.input(only(tensors)) : call.output(only(tensors));
        },
        tensors);
  }

  Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    return start(Operation::kAllGather, c10d::OpType::ALLGATHER, options.asyncOp, [&](Call& call) {
      call.input(only(inputs));
      call.outputs(only(outputs));
    });
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return start(Operation::kAllGather, c10d::OpType::_ALLGATHER_BASE, options.asyncOp,
                 inputs.size(), [&](Call& call, std::size_t i) {
                   call.input(inputs[i]);
                   call.output(outputs.at(i), call.split(outputs.at(i)));
                 });
  }

  Handle _allgather_base(Tensor& output, Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    Tensors outputs = {output};
    Tensors inputs = {input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    return start(Operation::kReduceScatter, c10d::OpType::REDUCE_SCATTER, options.asyncOp,
                 [&](Call& call) {
                   call.reduce_with(options.reduceOp);
                   call.inputs(only(inputs));
                   call.output(only(outputs));
                 });
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    return start(Operation::kReduceScatter, c10d::OpType::_REDUCE_SCATTER_BASE, options.asyncOp,
                 inputs.size(), [&](Call& call, std::size_t i) {
                   call.reduce_with(options.reduceOp);
                   call.input(inputs[i], call.split(inputs[i]));
                   call.output(outputs.at(i));
                 });
  }

  Handle _reduce_scatter_base(Tensor& output, Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    Tensors outputs = {output};
    Tensors inputs = {input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  Handle gather(std::vector<Tensors>& outputs, Tensors& inputs,
                const c10d::GatherOptions& options) override {
    return start(Operation::kGather, c10d::OpType::GATHER, options.asyncOp, [&](Call& call) {
      call.with_rank(options.rootRank);
      call.input(only(inputs));
      if (options.rootRank == rank_) call.outputs(only(outputs));
    });
  }

  Handle scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                 const c10d::ScatterOptions& options) override {
    return start(Operation::kScatter, c10d::OpType::SCATTER, options.asyncOp, [&](Call& call) {
      call.with_rank(options.rootRank);
      if (options.rootRank == rank_) call.inputs(apart_from(only(inputs), outputs));
      call.output(only(outputs));
    });
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    return start(Operation::kAllToAll, c10d::OpType::ALLTOALL, options.asyncOp, [&](Call& call) {
      call.inputs(apart_from(inputs, outputs));
      call.outputs(outputs);
    });
  }

  Handle alltoall_base(Tensor& output, Tensor& input, Shape& output_rows, Shape& input_rows,
                       const c10d::AllToAllOptions& options) override {
    return start(Operation::kAllToAll, c10d::OpType::ALLTOALL_BASE, options.asyncOp,
                 [&](Call& call) {
                   call.input(apart_from({input}, {output}).front(), call.split(input, input_rows));
                   call.output(output, call.split(output, output_rows));
                 });
  }

  Handle send(Tensors& tensors, int to, int tag) override {
    return start(
        Operation::kSend, c10d::OpType::SEND, true,
        [&](Call& call) {
          call.with_rank(to);
          call.request.declaration.tag = tag;
          call.input(only(tensors));
        },
        tensors);
  }

  Handle recv(Tensors& tensors, int from, int tag) override {
    auto work = start(Operation::kReceive, c10d::OpType::RECV, true, [&](Call& call) {
      call.with_rank(from);
      call.request.declaration.tag = tag;
      call.output(only(tensors));
    });
    work->source_rank = from;
    return work;
  }

  Handle recvAnysource(Tensors& /*tensors*/, int /*tag*/) override {
    raise_in_python(
        Error(ErrorKind::kUnsupported, "recv from any source is not supported; pass src"));
  }

  Handle barrier(const c10d::BarrierOptions& options) override {
    auto work = start(Operation::kBarrier, c10d::OpType::BARRIER, true,
                      [](Call& call) { call.request.in_stream = false; });
    work->blocks = true;
    work->limit = options.timeout;
    return work;
  }

 private:
  // An input that shares memory with an output could be overwritten before it is sent.
  static Tensors apart_from(Tensors inputs, const Tensors& outputs) {
    for (Tensor& input : inputs) {
      if (std::ranges::any_of(outputs,
                              [&](const Tensor& output) { return output.is_alias_of(input); }))
        input = input.clone();
    }
    return inputs;
  }

  // Makes `count` calls. A rank whose own arguments are wrong raises at once, but still makes the
  // call, so that it fails for all.
  template <class Fill>
  c10::intrusive_ptr<Work> start(Operation operation, c10d::OpType type, bool reported,
                                 std::size_t count, const Fill& fill) {
    const at::NoGradGuard unrecorded;
    auto work = c10::make_intrusive<Work>(communicator_->connection, rank_, type);
    raising_in_python([&] {
      refuse_in_forked_child();
      for (std::size_t i = 0; i < count; ++i) {
        Call call(*communicator_->connection, *work, size_);
        collective::Declaration& declared = call.request.declaration;
        declared.operation = operation;
        call.request.reported = reported;
        communicator_->connection->stream().wait_for_credit();
        try {
          fill(call, i);
        } catch (const Error& error) {
          communicator_->peer.call({.declaration = {.operation = operation,
                                                    .root = declared.root,
                                                    .tag = declared.tag,
                                                    .failure = error},
                                    .in_stream = false});
          throw Error(error.kind(), operation, ": ", error.what());
        }
        if (auto report = communicator_->peer.call(call.request))
          work->reports.push_back(std::move(report));
      }
    });
    // A call that is not asynchronous has no report, and what follows it waits for it anyway.
    if (!work->staged.empty()) reported ? keep_until_delivered(work) : work->copy_back();
    if (coalesced_) coalesced_->push_back(work);
    return work;
  }

  // One call, whose results are its outputs unless they are given.
  template <class Fill>
  c10::intrusive_ptr<Work> start(Operation operation, c10d::OpType type, bool reported,
                                 const Fill& fill, const Tensors& results = {}) {
    auto work = start(operation, type, reported, 1, [&](Call& call, std::size_t) { fill(call); });
    if (!results.empty()) work->results = results;
    return work;
  }

  std::shared_ptr<Communicator> communicator_;
  c10::intrusive_ptr<Options> options_;
  std::optional<Works> coalesced_;
};
// NOLINTEND(readability-identifier-naming)

// DistributedDataParallel warns unless a device has a timer. This machine's clock can't time a
// server.
struct NoTimer final : c10d::Timer {
  std::optional<std::int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

// The node, address, server name, pin and device of a roster's entry, as JSON can carry them.
using Offer = std::tuple<std::string, std::string, std::string, std::string, std::uint32_t>;

Offer peer_entry() {
  const std::shared_ptr<Device> device = raising_in_python([] { return device_at(-1); });
  const collective::Entry entry = client::entry_for(*device->connection, {}, device->id);
  return {to_hex(entry.node), entry.address, entry.server_name, to_hex(entry.pin),
          std::uint32_t(entry.device)};
}

c10::intrusive_ptr<c10d::Backend> process_group(const std::string& key,
                                                const std::vector<Offer>& offers,
                                                const std::vector<std::uint32_t>& ids, int rank,
                                                double timeout_s) {
  return raising_in_python([&] {
    if (offers.size() > collective::kMaxPeers)
      throw Error(ErrorKind::kValue, "a process group can have at most ", collective::kMaxPeers,
                  " ranks");
    const auto timeout =
        std::chrono::ceil<std::chrono::milliseconds>(std::min<std::chrono::duration<double>>(
            std::chrono::duration<double>(timeout_s), collective::kLongestTimeout));
    collective::Roster roster{key, {}, timeout, /*calls_peers_ranks=*/true};
    for (const auto& [node, address, name, pin, device] : offers) {
      roster.entries.push_back({collective::PeerId(ids.at(roster.size())),
                                from_hex(node).value_or(""), "", DeviceId(device), address, name,
                                from_hex(pin).value_or("")});
    }
    // A forked child must not touch its parent's session, not even to leave.
    const std::shared_ptr<Communicator> communicator(
        new Communicator(device_at(-1)->connection, roster, rank), [](Communicator* own) {
          if (!in_forked_child()) delete own;
        });
    communicator->peer.wait_until_joined();
    std::erase_if(all_communicators(), [](const auto& known) { return known.expired(); });
    all_communicators().push_back(communicator);
    return c10::make_intrusive<ProcessGroup>(communicator, rank, int(offers.size()), timeout);
  });
}

void leave_groups() {
  for (const std::weak_ptr<Communicator>& known : std::exchange(all_communicators(), {})) {
    if (const std::shared_ptr<Communicator> communicator = known.lock()) communicator->leave();
  }
}

}  // namespace

void define_process_group(py::module_& module) {
  if (!c10d::TimerRegistry()->Has(kRemote))
    c10d::TimerRegistry()->Register(kRemote,
                                    [](c10::Device) { return std::make_unique<NoTimer>(); });
  module.def("peer_entry", peer_entry);
  module.def("process_group", process_group);
  module.def("leave_groups", leave_groups);
}

}  // namespace teletensor::device
