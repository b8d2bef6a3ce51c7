#include "client/python/device/process_group.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "client/group/remote_group.h"
#include "client/python/device/collective_call.h"
#include "client/python/device/python.h"
#include "client/python/device/storages.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

using at::Tensor;
using collective::Operation;
using Tensors = std::vector<Tensor>;
using Handle = c10::intrusive_ptr<c10d::Work>;
using Works = std::vector<c10::intrusive_ptr<Work>>;

template <class Item>
Item& only(std::vector<Item>& items) {
  if (items.size() == 1) return items.front();
  throw Error(ErrorKind::kValue, "a rank passes one tensor, or one list, not ", items.size());
}

// The groups that the process's exit must leave. The GIL guards them.
std::vector<std::weak_ptr<client::Group>>& all_groups() {
  static auto* const groups = new std::vector<std::weak_ptr<client::Group>>;
  return *groups;
}

void leave(client::Group& group) {
  try {
    if (!in_forked_child()) group.leave();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its server is gone or silent
  }
}

// NOLINTBEGIN(readability-identifier-naming): PyTorch's names
class ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(std::shared_ptr<client::Connection> connection, std::shared_ptr<client::Group> group)
      : Backend(int(group->rank()), int(group->size())),
        connection_(std::move(connection)),
        group_(std::move(group)),
        options_(c10::make_intrusive<Options>("teletensor", group_->roster().timeout)) {
    init();
  }

  // A forked child must not touch its parent's session, not even to leave, so it leaks them.
  ~ProcessGroup() override {
    if (in_forked_child()) new (std::nothrow) std::pair(connection_, group_);
  }

  const std::string getBackendName() const override { return "teletensor"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void shutdown() override {
    if (!in_forked_child()) deliver_staged_results(*connection_, /*with_receives=*/true);
    leave(*group_);
  }

  // Calls never wait for each other, so there is nothing to merge but their results.
  void startCoalescing() override { coalesced_.emplace(); }

  Handle endCoalescing() override {
    auto all = c10::make_intrusive<Work>(connection_, rank_, c10d::OpType::COALESCED);
    for (const auto& work : std::exchange(coalesced_, std::nullopt).value_or(Works())) {
      std::ranges::copy(work->calls, std::back_inserter(all->calls));
      std::ranges::copy(work->results, std::back_inserter(all->results));
      all->parts.push_back(work);
    }
    return all;
  }

  void abort() override { group_->abort("aborted its process group"); }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start(Operation::kAllReduce, c10d::OpType::ALLREDUCE, options.asyncOp, tensors.size(),
                 [&](CollectiveCall& call, std::size_t i) {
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
        [&](CollectiveCall& call) {
          call.reduce_with(options.reduceOp);
          call.with_rank(options.rootRank);
          options.rootRank == rank_ ? call.in_place(only(tensors)) : call.input(only(tensors));
        },
        tensors);
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start(
        Operation::kBroadcast, c10d::OpType::BROADCAST, options.asyncOp,
        [&](CollectiveCall& call) {
          call.with_rank(options.rootRank);
          options.rootRank == rank_ ? call.input(only(tensors)) : call.output(only(tensors));
        },
        tensors);
  }

  Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    return start(Operation::kAllGather, c10d::OpType::ALLGATHER, options.asyncOp,
                 [&](CollectiveCall& call) {
                   call.input(only(inputs));
                   call.outputs(only(outputs));
                 });
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return start(Operation::kAllGather, c10d::OpType::_ALLGATHER_BASE, options.asyncOp,
                 inputs.size(), [&](CollectiveCall& call, std::size_t i) {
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
                 [&](CollectiveCall& call) {
                   call.reduce_with(options.reduceOp);
                   call.inputs(only(inputs));
                   call.output(only(outputs));
                 });
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    return start(Operation::kReduceScatter, c10d::OpType::_REDUCE_SCATTER_BASE, options.asyncOp,
                 inputs.size(), [&](CollectiveCall& call, std::size_t i) {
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
    return start(Operation::kGather, c10d::OpType::GATHER, options.asyncOp,
                 [&](CollectiveCall& call) {
                   call.with_rank(options.rootRank);
                   call.input(only(inputs));
                   if (options.rootRank == rank_) call.outputs(only(outputs));
                 });
  }

  Handle scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                 const c10d::ScatterOptions& options) override {
    return start(Operation::kScatter, c10d::OpType::SCATTER, options.asyncOp,
                 [&](CollectiveCall& call) {
                   call.with_rank(options.rootRank);
                   if (options.rootRank == rank_) call.inputs(apart_from(only(inputs), outputs));
                   call.output(only(outputs));
                 });
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    return start(Operation::kAllToAll, c10d::OpType::ALLTOALL, options.asyncOp,
                 [&](CollectiveCall& call) {
                   call.inputs(apart_from(inputs, outputs));
                   call.outputs(outputs);
                 });
  }

  Handle alltoall_base(Tensor& output, Tensor& input, Shape& output_rows, Shape& input_rows,
                       const c10d::AllToAllOptions& options) override {
    return start(Operation::kAllToAll, c10d::OpType::ALLTOALL_BASE, options.asyncOp,
                 [&](CollectiveCall& call) {
                   call.input(apart_from({input}, {output}).front(), call.split(input, input_rows));
                   call.output(output, call.split(output, output_rows));
                 });
  }

  Handle send(Tensors& tensors, int to, int tag) override {
    return start(
        Operation::kSend, c10d::OpType::SEND, true,
        [&](CollectiveCall& call) {
          call.with_rank(to);
          call.request.declaration.tag = tag;
          call.input(only(tensors));
        },
        tensors);
  }

  Handle recv(Tensors& tensors, int from, int tag) override {
    auto work = start(Operation::kReceive, c10d::OpType::RECV, true, [&](CollectiveCall& call) {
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
                      [](CollectiveCall& call) { call.request.in_stream = false; });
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
    auto work = c10::make_intrusive<Work>(connection_, rank_, type);
    raising_in_python([&] {
      refuse_in_forked_child();
      for (std::size_t i = 0; i < count; ++i) {
        CollectiveCall call(*connection_, *group_, *work);
        call.request.declaration.operation = operation;
        call.request.reported = reported;
        try {
          fill(call, i);
        } catch (const Error& error) {
          group_->start(call.request.refused(error));
          throw Error(error.kind(), operation, ": ", error.what());
        }
        work->calls.push_back(group_->start(std::move(call.request)));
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
    auto work =
        start(operation, type, reported, 1, [&](CollectiveCall& call, std::size_t) { fill(call); });
    if (!results.empty()) work->results = results;
    return work;
  }

  std::shared_ptr<client::Connection> connection_;
  std::shared_ptr<client::Group> group_;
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
    const std::shared_ptr<client::Connection> connection = device_at(-1)->connection;
    const auto group = std::make_shared<client::RemoteGroup>(
        connection, std::make_shared<const collective::Roster>(std::move(roster)), rank);
    group->wait_until_joined();
    std::erase_if(all_groups(), [](const auto& known) { return known.expired(); });
    all_groups().push_back(group);
    return c10::make_intrusive<ProcessGroup>(connection, group);
  });
}

void leave_groups() {
  for (const std::weak_ptr<client::Group>& known : std::exchange(all_groups(), {})) {
    if (const std::shared_ptr<client::Group> group = known.lock()) leave(*group);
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
