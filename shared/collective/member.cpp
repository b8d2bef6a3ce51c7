#include "shared/collective/member.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "shared/base/error.h"
#include "shared/tensor/shape.h"

namespace teletensor::collective {
namespace {

using Kind = Header::Kind;

constexpr std::string_view kRemedy = ". The group is broken; form a new one";
constexpr std::size_t kMaxFailureChars = 8192;
constexpr std::size_t kMaxHeldMessages = 8 * kMaxPeers;

std::uint64_t total_bytes(const std::vector<Region>& regions) {
  std::uint64_t total = 0;
  for (const Region& region : regions) total += region.size_bytes;
  return total;
}

// Whether the call can start to send without knowing anything of the others'.
bool is_eager(const Request& request) {
  const Declaration& call = request.call;
  return !call.failure && !call.discovers_outputs && !call.has_node_collective() &&
         !call.inputs.empty() && total_bytes(request.operands.inputs) <= kSmallBytes;
}

std::vector<Region> regions_of(const Operands& operands) {
  std::vector<Region> regions = operands.inputs;
  regions.insert(regions.end(), operands.outputs.begin(), operands.outputs.end());
  return regions;
}

bool adjoin(const std::vector<Region>& parts) {
  return std::ranges::adjacent_find(parts, [](const Region& part, const Region& next) {
           return next.buffer != part.buffer ||
                  next.offset_bytes != part.offset_bytes + part.size_bytes;
         }) == parts.end();
}

void provide_outputs(Request& request) {
  const auto item_bytes = std::int64_t(request.call.item_bytes());
  const Shape& counts = request.call.outputs;
  const std::int64_t items =
      std::accumulate(counts.begin(), counts.end(), std::int64_t{0}, checked_add);
  Region next = request.allocate(checked_multiply(items, item_bytes));
  for (const std::int64_t count : counts) {
    next.size_bytes = count * item_bytes;
    request.operands.outputs.push_back(next);
    next.offset_bytes += next.size_bytes;
  }
}

void hand_over(Runner& runner, const Header& header, std::string_view payload) {
  if (header.kind == Kind::kGrant) {
    runner.grant(header.from, header.wave);
  } else {
    runner.deliver(header, payload);
  }
}

}  // namespace

Member::Member(const Roster& roster, const Nodes& nodes, Rank rank, Backend& backend,
               Fabric& fabric)
    : context_{roster, nodes, rank, backend, fabric},
      arrivals_from_(roster.size()),
      presence_(roster.size(), Presence::kHere) {}

// Before the calls' memory goes.
Member::~Member() { context_.node_collective = nullptr; }

// What goes wrong in the middle of an exchange can't be undone, so it breaks the group.
template <class Action>
void Member::guarded(Rank culprit, const Action& action) {
  try {
    action();
  } catch (const std::exception&) {
    const Error error = current_error();
    const bool foul = error.kind() == ErrorKind::kProtocol;
    fail(Error(ErrorKind::kPeer, context_.roster.name(foul ? culprit : context_.rank),
               foul ? " broke the protocol: " : " failed in mid-exchange: ", error.what()));
  }
  go_on_leaving();
}

void Member::start(Request request) {
  Declaration& call = request.call;
  const auto refuse = [&](const Error& why) { request.done({why, false, std::move(call)}); };
  if (failure_) return refuse(*failure_);
  if (!leavers_.empty() || has_left()) {
    return refuse(Error(ErrorKind::kValue, call.operation, ": ",
                        context_.roster.name(context_.rank),
                        " has left its group; register it again"));
  }
  try {
    if (!call.failure) check_form(call, context_.rank, context_.roster.size());
  } catch (const Error& error) {
    call.failure = error;
  }
  QueueKey key{QueueKind::kGroup, kNoRank, 0};
  if (call.is_pairwise()) {
    // With no other peer to tell, it fails here alone.
    if (call.root >= context_.roster.size() || call.root == context_.rank) {
      return refuse(Error(ErrorKind::kValue, call.operation, ": ",
                          call.failure ? call.failure->what() : "there is no such peer"));
    }
    key = {call.operation == Operation::kSend ? QueueKind::kSending : QueueKind::kReceiving,
           call.root, call.tag};
  }
  CallQueue& queue = queues_[key];
  Queued& queued = queue.requests.emplace_back(Queued{std::move(request)});
  guarded(context_.rank, [&] {
    if (queue.requests.size() == 1 && ++busy_queues_ > kMaxQueues) {
      throw Error(ErrorKind::kValue, "it has sends and receives under way for more than ",
                  kMaxQueues, " pairs of peer and tag; wait for some first");
    }
    const std::vector<Region> regions = regions_of(queued.operands);
    offer_node_collective(queued, regions);
    queued.earlier_work = context_.backend.fence(regions);
    pump(key);
  });
}

// Sends and receives stay out, since their queues would not reach it in one order at both ends.
void Member::offer_node_collective(Queued& request, const std::vector<Region>& regions) {
  withdraw_offer(request);  // These fields are not the caller's to set.
  Declaration& call = request.call;
  const std::vector<Rank>& node = node_of(context_.nodes, context_.rank);
  if (node.size() == 1 || call.operation >= Operation::kBarrier || call.failure ||
      node_join_.failure()) {
    return;
  }
  std::unique_ptr<NodeCollective>& own = context_.node_collective;
  if (!own) {
    own = context_.backend.node_collective(context_.roster.entries[context_.rank].device,
                                           std::ranges::find(node, context_.rank) - node.begin(),
                                           node.size());
  }
  const auto is_reached = [&](const Region& region) {
    return region.size_bytes == 0 || own->reaches(*region.buffer);
  };
  const bool able = own && (!call.reduces() || own->can_reduce(call.dtype, call.reduction)) &&
                    std::ranges::all_of(regions, is_reached);
  if (!able) return;
  call.node_device = own->device_identity();
  call.parts_adjoin = context_.nodes.size() == 1 && adjoin(request.operands.inputs) &&
                      adjoin(request.operands.outputs);
  request.turn = own->take_turn(&context_.roster);
}

void Member::withdraw_offer(Queued& request) {
  request.call.node_device.clear();
  request.call.parts_adjoin = false;
  request.turn = nullptr;
}

// Peers that call two groups in opposite orders would each wait for their turn for ever. So a call
// that has waited long enough does without, and takes the schedules, which need no order. A program
// that does so once will do so again, so the wait is then much shorter, until turns come in time.
bool Member::awaits_turn(CallQueue& queue) {
  constexpr int kShortening = 32;
  Queued& request = queue.requests.front();
  if (!request.turn) return false;
  if (!node_join_.failure()) {
    if (request.turn->passed()) {
      wait_for_turn_ = std::min(2 * wait_for_turn_, kLongestWaitForTurn);
      return false;
    }
    if (queue.waited < std::min(wait_for_turn_, context_.roster.timeout / 2)) return true;
    wait_for_turn_ = std::max(wait_for_turn_ / kShortening, std::chrono::milliseconds(1));
  }
  withdraw_offer(request);
  return false;
}

std::vector<Rank> Member::others_in(const QueueKey& key) const {
  if (key.kind != QueueKind::kGroup) return {key.other};
  std::vector<Rank> others(context_.roster.size());
  std::iota(others.begin(), others.end(), 0);
  others.erase(others.begin() + context_.rank);
  return others;
}

Header Member::header_for(const QueueKey& key) const {
  return {.queue = key.kind, .from = std::uint16_t(context_.rank), .tag = key.tag};
}

// A peer that has left without making the queue's first call, if there is one.
Rank Member::departed_from(const QueueKey& key, const CallQueue& queue) const {
  if (departures_ == 0) return kNoRank;
  for (const Rank other : others_in(key)) {
    if (presence_[other] == Presence::kGone && !queue.arrivals.contains(other)) return other;
  }
  return kNoRank;
}

void Member::pump(QueueKey key) {
  const auto found = queues_.find(key);
  if (found == queues_.end()) return;
  CallQueue& queue = found->second;
  while (!queue.requests.empty() && step(key, queue)) {
  }
  if (queue.requests.empty() && queue.arrivals.empty()) queues_.erase(found);
}

void Member::pump_all() {
  for (auto next = queues_.begin(); next != queues_.end();) pump((next++)->first);
}

// Takes the queue's first call as far as it can go, and says whether that was to its end.
bool Member::step(const QueueKey& key, CallQueue& queue) {
  if (std::shared_ptr<Fence>& fence = queue.requests.front().earlier_work) {
    if (!fence->passed()) return false;
    fence = nullptr;
  }
  if (!queue.agreed) {
    // No later call of this queue can succeed either, so it need not stay in step.
    if (const Rank departed = departed_from(key, queue); departed != kNoRank) {
      finish(queue, Error(ErrorKind::kPeer, queue.requests.front().call.operation, ": ",
                          context_.roster.name(departed), " has left the group; form a new one"));
      return true;
    }
    if (!queue.declared && awaits_turn(queue)) return false;
    if (!queue.declared) declare(key, queue);
    const std::size_t others = key.kind == QueueKind::kGroup ? context_.roster.size() - 1 : 1;
    if (queue.arrivals.size() < others) return false;
    if (std::optional<Error> mismatch = decide(queue)) {
      finish(queue, std::move(mismatch));
      return true;
    }
  }
  if (!begin_exchange(key, queue) || !run(queue)) return false;
  finish(queue, std::nullopt);
  return true;
}

void Member::declare(const QueueKey& key, CallQueue& queue) {
  const Request& request = queue.requests.front();
  const std::string bytes = request.call.encode();
  Header header = header_for(key);
  header.kind = Kind::kDeclaration;
  for (const Rank other : others_in(key)) {
    header.to = other;
    context_.fabric.send(header, bytes);
  }
  queue.declared = true;
  if (!is_eager(request)) return;
  Declaration presumed = request.call;
  if (presumed.operation == Operation::kBroadcast) presumed.root = context_.rank;
  queue.exchange.emplace(context_, presumed, request.operands, header_for(key));
}

std::optional<Error> Member::decide(CallQueue& queue) {
  Queued& request = queue.requests.front();
  std::vector<Declared> all = {{context_.rank, &request.call}};
  for (const auto& [rank, arrivals] : queue.arrivals) all.push_back({rank, &arrivals.front().call});
  std::ranges::sort(all, {}, &Declared::rank);
  try {
    request.call = agree(all, context_.rank, context_.roster);
  } catch (const Error& error) {
    return error;
  }
  if (request.call.discovers_outputs) provide_outputs(request);
  if (!request.call.has_node_collective()) withdraw_offer(request);
  queue.agreed = true;
  queue.waited = {};
  return std::nullopt;
}

// Says whether it has begun. The first call that uses the node's collective waits for that to
// start.
bool Member::begin_exchange(const QueueKey& key, CallQueue& queue) {
  if (queue.begun) return true;
  Queued& request = queue.requests.front();
  if (request.call.has_node_collective() && !node_join_.advance(queue.waited)) return false;
  if (const auto& why = node_join_.failure(); why && request.call.has_node_collective()) {
    withdraw_offer(request);
    request.notice = concat("its devices can't exchange tensors directly, so this group's ",
                            "collectives go through host memory, which is slower. ", *why);
  }
  if (!queue.exchange)
    queue.exchange.emplace(context_, request.call, request.operands, header_for(key));
  queue.begun = true;
  queue.waited = {};
  if (queue.exchange) queue.exchange->begin();
  return true;
}

bool Member::run(CallQueue& queue) {
  if (!queue.exchange) return false;
  Exchange& exchange = *queue.exchange;
  if (exchange.poll()) return true;
  Runner* const runner = exchange.runner();
  if (runner == nullptr || std::exchange(queue.caught_up, true)) return false;
  for (auto& [rank, arrivals] : queue.arrivals) {
    for (const auto& [header, payload] : std::exchange(arrivals.front().held, {}))
      hand_over(*runner, header, payload);
  }
  return exchange.poll();
}

void Member::finish(CallQueue& queue, std::optional<Error> failure) {
  Queued request = std::move(queue.requests.front());
  queue.requests.pop_front();
  if (queue.requests.empty()) --busy_queues_;
  const bool spoiled = failure && queue.agreed;
  queue.exchange.reset();
  queue.declared = queue.agreed = queue.begun = queue.caught_up = false;
  queue.waited = {};
  for (auto next = queue.arrivals.begin(); next != queue.arrivals.end();) {
    --arrivals_from_[next->first];
    next->second.erase(next->second.begin());
    next = next->second.empty() ? queue.arrivals.erase(next) : std::next(next);
  }
  request.turn = nullptr;
  request.done({std::move(failure), spoiled, std::move(request.call), std::move(request.notice)});
}

void Member::receive(const Header& header, std::string_view payload) {
  guarded(header.from, [&] { take(header, payload); });
}

void Member::take(const Header& header, std::string_view payload) {
  if (header.kind == Kind::kFarewell) return take_farewell(header.from);
  if (header.kind == Kind::kFarewellHeard) {
    unheard_.erase(header.from);
    return;
  }
  if (header.kind == Kind::kFailure)
    return break_off(Error(ErrorKind::kPeer, payload.substr(0, kMaxFailureChars)));
  if (failure_ || presence_[context_.rank] != Presence::kHere) return;
  if (header.kind == Kind::kInvitation || header.kind == Kind::kJoined) {
    node_join_.receive(header, payload);
    return pump_all();
  }
  QueueKey key{QueueKind::kGroup, kNoRank, 0};
  if (header.queue != QueueKind::kGroup) {
    key = {header.queue == QueueKind::kSending ? QueueKind::kReceiving : QueueKind::kSending,
           header.from, header.tag};
  }
  if (header.kind == Kind::kDeclaration) {
    take_declaration(key, header.from, payload);
  } else {
    take_data(key, header, payload);
  }
  pump(key);
}

void Member::take_declaration(const QueueKey& key, Rank from, std::string_view payload) {
  Declaration call = Declaration::decode(payload);
  const bool fits = key.kind == QueueKind::kGroup
                        ? !call.is_pairwise()
                        : call.operation == (key.kind == QueueKind::kSending ? Operation::kReceive
                                                                             : Operation::kSend);
  if (!fits) throw Error(ErrorKind::kProtocol, "a call is in the wrong queue");
  std::vector<Arrival>& arrivals = queues_[key].arrivals[from];
  arrivals.push_back({std::move(call)});
  if (++arrivals_from_[from] > 2 * kMaxQueues || arrivals.size() > 2)
    throw Error(ErrorKind::kProtocol, "it is too many calls ahead");
}

// Data belongs to its sender's latest declaration. If that call is over here, it is not needed.
void Member::take_data(const QueueKey& key, const Header& header, std::string_view payload) {
  const auto queue = queues_.find(key);
  if (queue == queues_.end()) return;
  const auto arrivals = queue->second.arrivals.find(header.from);
  if (arrivals == queue->second.arrivals.end()) return;
  const bool current = arrivals->second.size() == 1 && queue->second.declared;
  if (std::optional<Exchange>& exchange = queue->second.exchange;
      current && queue->second.caught_up && exchange) {
    queue->second.waited = {};
    if (Runner* const runner = exchange->runner()) hand_over(*runner, header, payload);
    return;
  }
  Arrival& arrival = arrivals->second.back();
  arrival.held.emplace_back(header, payload);
  arrival.held_bytes += payload.size();
  if (arrival.held_bytes > (current ? kMaxUngrantedBytes : kSmallBytes) ||
      arrival.held.size() > kMaxHeldMessages) {
    throw Error(ErrorKind::kProtocol, "it sent more than it was granted");
  }
}

void Member::take_farewell(Rank from) {
  if (std::exchange(presence_[from], Presence::kGone) == Presence::kGone) return;
  ++departures_;
  context_.fabric.send({.kind = Kind::kFarewellHeard,
                        .from = std::uint16_t(context_.rank),
                        .to = std::uint16_t(from)},
                       {});
  pump_all();
}

void Member::resume() {
  guarded(context_.rank, [&] {
    for (auto& [key, queue] : queues_) {
      if (Runner* const runner = queue.exchange ? queue.exchange->runner() : nullptr)
        runner->resume();
    }
    pump_all();
  });
}

bool Member::needs_polling() const {
  return std::ranges::any_of(queues_, [](const auto& entry) {
    const CallQueue& queue = entry.second;
    if (queue.exchange) return queue.exchange->needs_polling();
    if (queue.requests.empty()) return false;
    const Queued& first = queue.requests.front();
    // Without an exchange, a call that is agreed waits for its node to join.
    return first.earlier_work || queue.agreed || (first.turn && !queue.declared);
  });
}

Error Member::timed_out(const QueueKey& key, CallQueue& queue) const {
  const Operation operation = queue.requests.front().call.operation;
  const std::string time = format_duration(context_.roster.timeout);
  const std::string self = context_.roster.name(context_.rank);
  if (queue.agreed) {
    const Runner* const runner = queue.exchange ? queue.exchange->runner() : nullptr;
    return Error(
        ErrorKind::kPeer, operation, " has made no progress for ", time, ": ", self, " waits for ",
        runner != nullptr ? context_.roster.name(runner->awaited()) : "its node's devices");
  }
  std::vector<std::string> late;
  for (const Rank other : others_in(key)) {
    if (!queue.arrivals.contains(other)) late.push_back(context_.roster.name(other));
  }
  return Error(ErrorKind::kPeer, enumerate(late), " did not join the ", operation, " of ", self,
               " within ", time, "; see that all peers make the same calls, or allow more time");
}

void Member::tick(std::chrono::milliseconds elapsed) {
  for (auto& [key, queue] : queues_) {
    if (queue.requests.empty() || queue.requests.front().earlier_work) continue;
    // A call may have begun just before a tick, so it is late only at the one after its time.
    if (std::exchange(queue.waited, queue.waited + elapsed) >= context_.roster.timeout)
      return fail(timed_out(key, queue));
  }
}

void Member::lose(Rank peer, std::string_view how) {
  unheard_.erase(peer);
  if (presence_[peer] == Presence::kHere && presence_[context_.rank] == Presence::kHere)
    fail(Error(ErrorKind::kPeer, context_.roster.name(peer), " ", how));
  go_on_leaving();
}

void Member::tell_all(Kind kind, std::string_view payload) {
  for (const Rank other : others_in({QueueKind::kGroup, kNoRank, 0})) {
    context_.fabric.send(
        {.kind = kind, .from = std::uint16_t(context_.rank), .to = std::uint16_t(other)}, payload);
  }
}

void Member::fail(const Error& why) {
  if (failure_ || has_left()) return;
  const std::string message =
      concat(std::string_view(why.what()).substr(0, kMaxFailureChars / 2), kRemedy);
  tell_all(Kind::kFailure, message);
  break_off(Error(ErrorKind::kPeer, message));
}

void Member::break_off(const Error& why) {
  if (failure_) return;
  failure_ = why;
  context_.node_collective = nullptr;  // First, so that it stops touching the calls' memory.
  for (auto& [key, queue] : queues_) {
    while (!queue.requests.empty()) finish(queue, why);
  }
  queues_.clear();
  go_on_leaving();
}

void Member::leave(std::function<void()> done) {
  if (has_left()) return done();
  leavers_.push_back(std::move(done));
  go_on_leaving();
}

void Member::go_on_leaving() {
  if (leavers_.empty() || busy_queues_ > 0) return;
  Presence& own = presence_[context_.rank];
  if (own == Presence::kHere && !failure_) {
    own = Presence::kLeaving;
    for (const Rank other : others_in({QueueKind::kGroup, kNoRank, 0})) {
      if (presence_[other] == Presence::kHere) unheard_.insert(other);
    }
    tell_all(Kind::kFarewell, {});
  }
  if (!unheard_.empty() && !failure_) return;
  own = Presence::kGone;
  context_.node_collective = nullptr;
  queues_.clear();
  for (const auto& done : std::exchange(leavers_, {})) done();
}

}  // namespace teletensor::collective
