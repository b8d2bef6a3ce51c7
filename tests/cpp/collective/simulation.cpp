#include "tests/cpp/collective/simulation.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "shared/base/error.h"

namespace teletensor::testing {

using namespace collective;

namespace {

char* bytes_of(const Region& region) {
  return region.buffer != nullptr
             ? static_cast<SimulatedBackend::Memory*>(region.buffer)->bytes.data() +
                   region.offset_bytes
             : nullptr;
}

Values values_in(const Region& region) {
  Values values(region.size_bytes / 4);
  std::copy_n(bytes_of(region), region.size_bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

void put(const Values& values, const Region& region) {
  std::copy_n(reinterpret_cast<const char*>(values.data()), region.size_bytes, bytes_of(region));
}

struct Never final : Fence {
  bool passed() override { return false; }
};

}  // namespace

// Stands in for a library such as NCCL, for sums of int32. A step sends its values to some ends at
// once, and then awaits those of some.
struct SimulatedBackend::Meeting {
  std::map<std::pair<std::size_t, std::size_t>, std::deque<Values>> by_sender_and_receiver;
};

class SimulatedBackend::End final : public NodeCollective {
 public:
  End(SimulatedBackend& backend, DeviceId device, std::size_t index, std::size_t count)
      : backend_(backend), device_(device), index_(index), count_(count) {}

  std::string device_identity() const override { return concat(std::uint32_t(device_)); }
  bool reaches(Buffer&) const override { return true; }
  bool can_reduce(DType dtype, Reduction) const override { return dtype == DType::kI32; }
  std::unique_ptr<Fence> take_turn(const void*) override {
    return backend_.turns_come ? nullptr : std::make_unique<Never>();
  }
  std::string invite() override { return concat(backend_.meetings_.size()); }
  void join(std::string_view invitation) override {
    std::shared_ptr<Meeting>& meeting = backend_.meetings_[std::string(invitation)];
    if (!meeting) meeting = std::make_shared<Meeting>();
    meeting_ = meeting;
  }

  bool has_joined() override {
    if (backend_.cannot_join == device_) throw Error(ErrorKind::kRuntime, "it has no way there");
    return meeting_ != nullptr;
  }

  void start(const NodeRound& round) override {
    unsent_ = unreceived_ = round.steps;
    ++backend_.node_calls;
  }

  bool finished() override {
    using enum NodeStep::Kind;
    for (const auto& [kind, from, to, peer] : std::exchange(unsent_, {})) {
      ++backend_.node_calls;
      for (std::size_t other = 0; other < count_ && from.size_bytes > 0; ++other) {
        if (kind == kAllReduce || kind == kReduceScatter || kind == kAllGather ||
            kind == kBroadcast || other == peer) {
          meeting_->by_sender_and_receiver[{index_, other}].push_back(
              values_in(kind == kReduceScatter ? part_of(from, other) : from));
        }
      }
    }
    for (; !unreceived_.empty(); unreceived_.erase(unreceived_.begin())) {
      const auto& [kind, from, to, peer] = unreceived_.front();
      std::vector<std::deque<Values>*> queues;
      for (std::size_t other = 0; other < count_ && to.size_bytes > 0; ++other) {
        if (kind <= kAllGather || other == peer)
          queues.push_back(&meeting_->by_sender_and_receiver[{other, index_}]);
      }
      if (std::ranges::any_of(queues, [](const auto* queue) { return queue->empty(); }))
        return false;
      if (kind == kAllGather) {
        for (std::size_t other = 0; other < count_; ++other) {
          put(queues[other]->front(), part_of(to, other));
          queues[other]->pop_front();
        }
        continue;
      }
      Values sum(to.size_bytes / 4);
      for (std::deque<Values>* const queue : queues) {
        std::ranges::transform(sum, queue->front(), sum.begin(), std::plus());
        queue->pop_front();
      }
      put(sum, to);
    }
    return true;
  }

 private:
  Region part_of(const Region& entire, std::size_t end) const {
    const std::uint64_t size_bytes = entire.size_bytes / count_;
    return {entire.buffer, entire.offset_bytes + (end * size_bytes), size_bytes};
  }

  SimulatedBackend& backend_;
  DeviceId device_;
  std::size_t index_;
  std::size_t count_;
  std::shared_ptr<Meeting> meeting_;
  std::vector<NodeStep> unsent_, unreceived_;
};

std::unique_ptr<Buffer> SimulatedBackend::allocate(DeviceId, std::uint64_t size_bytes) {
  auto memory = std::make_unique<Memory>();
  memory->bytes.assign(size_bytes, '\xff');
  return memory;
}

void SimulatedBackend::write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) {
  std::ranges::copy(from, bytes_of({&buffer, offset_bytes}));
}

void SimulatedBackend::read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) {
  std::copy_n(bytes_of({&buffer, offset_bytes}), into.size(), into.begin());
}

char* SimulatedBackend::host_address(Buffer& buffer) {
  return opaque ? nullptr : bytes_of({&buffer});
}

std::unique_ptr<NodeCollective> SimulatedBackend::node_collective(DeviceId device,
                                                                  std::size_t index,
                                                                  std::size_t count) {
  return has_node_collectives ? std::make_unique<End>(*this, device, index, count) : nullptr;
}

std::vector<Values> Simulation::Call::outputs() const {
  std::vector<Values> all(output_regions.size());
  std::ranges::transform(output_regions, all.begin(), values_in);
  return all;
}

Simulation::Simulation(const SimulationOptions& options)
    : random_(options.seed),
      wires_(options.node_of.size() * options.node_of.size()),
      last_call_time_(options.node_of.size()),
      capacity_bytes_(std::size_t{1} << (random_() % 24)) {
  backend_.opaque = options.opaque_memory;
  backend_.has_node_collectives = options.node_collectives;
  backend_.turns_come = options.turns_come;
  if (options.cannot_join) backend_.cannot_join = DeviceId(*options.cannot_join);
  roster_.timeout = kTimeout;
  for (const Rank node : options.node_of)
    roster_.entries.push_back({.id = PeerId(100 + roster_.size()),
                               .node = std::to_string(node),
                               .device = DeviceId(roster_.size())});
  nodes_ = nodes_of(roster_);
  for (Rank rank = 0; rank < size(); ++rank)
    members_.emplace_back(roster_, nodes_, rank, backend_, static_cast<Fabric&>(*this));
}

void Simulation::post(Event event) {
  event.order = posted_++;
  events_.push_back(std::move(event));
  std::push_heap(events_.begin(), events_.end());
}

void Simulation::later(Rank rank, std::function<void()> action) {
  last_call_time_[rank] = std::max(last_call_time_[rank], now_) + (random_() % 200);
  post({.time = last_call_time_[rank],
        .header = {.to = std::uint16_t(rank)},
        .action = std::move(action)});
}

std::shared_ptr<Simulation::Call> Simulation::call(Rank rank, Declaration declaration,
                                                   const std::vector<Values>& inputs,
                                                   bool in_place) {
  auto made = std::make_shared<Call>();
  const auto region = [this, &call = *made](std::uint64_t size_bytes) {
    return Region{call.buffers.emplace_back(backend_.allocate({}, size_bytes)).get(), 0,
                  size_bytes};
  };
  Request request;
  for (const Values& values : inputs) {
    declaration.inputs.push_back(std::ssize(values));
    put(values, request.operands.inputs.emplace_back(region(4 * values.size())));
  }
  for (const std::int64_t count : declaration.outputs)
    request.operands.outputs.push_back(in_place ? request.operands.inputs.front()
                                                : region(4 * count));
  made->output_regions = request.operands.outputs;
  request.call = std::move(declaration);
  request.allocate = [made, region](std::uint64_t size_bytes) {
    return made->output_regions.emplace_back(region(size_bytes));
  };
  request.done = [this, made](Completion completion) {
    made->completion = std::move(completion);
    --unfinished_;
  };
  ++unfinished_;
  later(rank, [this, rank, request] { members_[rank].start(request); });
  return made;
}

void Simulation::leave(Rank rank, const std::function<void()>& done) {
  later(rank, [this, rank, done] { members_[rank].leave(done); });
}

void Simulation::lose(Rank rank, std::size_t after_messages, bool noticed) {
  victim_ = rank;
  messages_to_live_ = after_messages;
  noticed_ = noticed;
  if (after_messages == 0) die();
}

void Simulation::die() {
  dead_ = true;
  for (Rank other = 0; noticed_ && other < size(); ++other) {
    post({.time =
              std::max(now_, wires_[(victim_ * size()) + other].last_arrival) + (random_() % 100),
          .header = {.to = std::uint16_t(other)},
          .action = [this, other] { members_[other].lose(victim_, "has died"); }});
  }
}

void Simulation::send(const Header& header, std::string_view payload) {
  if (dead_ && header.from == victim_) return;
  if (header.kind == Header::Kind::kChunk) {
    sent_bytes[header.from] += payload.size();
    if (roster_.entries[header.from].node != roster_.entries[header.to].node)
      crossing_bytes += payload.size();
  }
  Wire& wire = wires_[(header.from * size()) + header.to];
  wire.in_flight_bytes += payload.size();
  // Most messages are quick, and a few hold up their link for long.
  wire.last_arrival =
      std::max(wire.last_arrival, now_ + (random_() % (random_() % 16 == 0 ? 2000 : 50)));
  post({.time = wire.last_arrival, .header = header, .payload = std::string(payload)});
  if (messages_to_live_ == 0) return;
  if (--messages_to_live_ == 0) die();
}

bool Simulation::has_room(Rank to) {
  Wire& wire = wires_[(acting_ * size()) + to];
  wire.was_full |= wire.in_flight_bytes >= capacity_bytes_;
  return wire.in_flight_bytes < capacity_bytes_;
}

void Simulation::happen(Event& event) {
  const Header& header = event.header;
  now_ = event.time;
  if (dead_ && header.to == victim_) return;
  acting_ = header.to;
  if (event.action) return event.action();
  members_[header.to].receive(header, event.payload);
  Wire& wire = wires_[(header.from * size()) + header.to];
  wire.in_flight_bytes -= event.payload.size();
  if (wire.in_flight_bytes < capacity_bytes_ && std::exchange(wire.was_full, false))
    members_[acting_ = header.from].resume();
}

// Members' clocks advance only while the network is idle, so only a call that is stuck times out.
void Simulation::run() {
  constexpr std::chrono::milliseconds kStep(50);
  sent_bytes.assign(size(), 0);
  crossing_bytes = 0;
  for (idle = {}; idle < 4 * kTimeout;) {
    while (!events_.empty()) {
      std::pop_heap(events_.begin(), events_.end());
      Event event = std::move(events_.back());
      events_.pop_back();
      happen(event);
    }
    if (unfinished_ == 0) return;
    const std::size_t node_calls = backend_.node_calls;
    const std::size_t unfinished = unfinished_;
    for (acting_ = 0; acting_ < size(); ++acting_) {
      if (members_[acting_].needs_polling()) members_[acting_].resume();
    }
    if (!events_.empty() || node_calls != backend_.node_calls || unfinished != unfinished_)
      continue;
    idle += kStep;
    for (acting_ = 0; acting_ < size(); ++acting_) members_[acting_].tick(kStep);
  }
}

}  // namespace teletensor::testing
