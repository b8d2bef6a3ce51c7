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
// Peers that call two groups in opposite orders would each wait for their turn for ever. So after
// this long a call does without, and takes the schedules, which need no order.
constexpr std::chrono::milliseconds kLongestWaitForTurn = std::chrono::seconds(5);

std::uint64_t total_bytes(const std::vector<Region>& regions) {
  std::uint64_t total = 0;
  for (const Region& region : regions) total += region.size_bytes;
  return total;
}

// Whether the call can start to send without knowing anything of the others'.
bool is_eager(const Request& request) {
  const Declaration& call = request.call;
  return !call.failure && !call.learns && !call.has_node_collective() && !call.inputs.empty() &&
         total_bytes(request.operands.inputs) <= kSmallBytes;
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

Member::Member(const Roster& roster, const Nodes& nodes, Rank rank, Backend& backend, Link& link)
    : seat_{roster, nodes, rank, backend, link},
      arrivals_from_(roster.size()),
      presence_(roster.size(), Presence::kHere) {}

// Before the calls' memory goes.
Member::~Member() { seat_.node_collective = nullptr; }

// What goes wrong in the middle of an exchange can't be undone, so it breaks the group.
template <class Action>
void Member::guarded(Rank culprit, const Action& action) {
  try {
    action();
  } catch (const std::exception&) {
    const Error error = current_error();
    const bool foul = error.kind() == ErrorKind::kProtocol;
    fail(Error(ErrorKind::kPeer, seat_.roster.name(foul ? culprit : seat_.rank),
               foul ? " broke the protocol: " : " failed in mid-exchange: ", error.what()));
  }
  go_on_leaving();
}

void Member::start(Request request) {
  Declaration& call = request.call;
  const auto refuse = [&](const Error& why) { request.done({why, false, std::move(call)}); };
  if (failure_) return refuse(*failure_);
  if (!leavers_.empty() || has_left()) {
    return refuse(Error(ErrorKind::kValue, call.operation, ": ", seat_.roster.name(seat_.rank),
                        " has left its group; register it again"));
  }
  try {
    if (!call.failure) check_form(call, seat_.rank, seat_.roster.size());
  } catch (const Error& error) {
    call.failure = error;
  }
  LaneKey key{LaneKind::kGroup, kNoRank, 0};
  if (call.is_pairwise()) {
    // With no other peer to tell, it fails here alone.
    if (call.root >= seat_.roster.size() || call.root == seat_.rank) {
      return refuse(Error(ErrorKind::kValue, call.operation, ": ",
                          call.failure ? call.failure->what() : "there is no such peer"));
    }
    key = {call.operation == Operation::kSend ? LaneKind::kSending : LaneKind::kReceiving,
           call.root, call.tag};
  }
  Lane& lane = lanes_[key];
  Queued& queued = lane.requests.emplace_back(Queued{std::move(request)});
  guarded(seat_.rank, [&] {
    if (lane.requests.size() == 1 && ++busy_lanes_ > kMaxLanes) {
      throw Error(ErrorKind::kValue, "it has sends and receives under way for more than ",
                  kMaxLanes, " pairs of peer and tag; wait for some first");
    }
    const std::vector<Region> regions = regions_of(queued.operands);
    offer_node_collective(queued, regions);
    queued.earlier_work = seat_.backend.fence(regions);
    pump(key);
  });
}

// Sends and receives stay out, since their lanes would not reach it in one order at both ends.
void Member::offer_node_collective(Queued& request, const std::vector<Region>& regions) {
  withdraw_offer(request);  // These fields are not the caller's to set.
  Declaration& call = request.call;
  const std::vector<Rank>& node = node_of(seat_.nodes, seat_.rank);
  if (node.size() == 1 || call.operation >= Operation::kBarrier || call.failure ||
      node_join_.failure()) {
    return;
  }
  std::unique_ptr<NodeCollective>& own = seat_.node_collective;
  if (!own) {
    own = seat_.backend.node_collective(seat_.roster.entries[seat_.rank].device,
                                        std::ranges::find(node, seat_.rank) - node.begin(),
                                        node.size());
  }
  const auto is_reached = [&](const Region& region) {
    return region.size_bytes == 0 || own->reaches(*region.buffer);
  };
  const bool able = own && (!call.reduces() || own->can_reduce(call.dtype, call.reduction)) &&
                    std::ranges::all_of(regions, is_reached);
  if (!able) return;
  call.node_device = own->device_identity();
  call.parts_adjoin = seat_.nodes.size() == 1 && adjoin(request.operands.inputs) &&
                      adjoin(request.operands.outputs);
  request.turn = own->take_turn(&seat_.roster);
}

void Member::withdraw_offer(Queued& request) {
  request.call.node_device.clear();
  request.call.parts_adjoin = false;
  request.turn = nullptr;
}

bool Member::awaits_turn(Lane& lane) const {
  Queued& request = lane.requests.front();
  if (!request.turn) return false;
  if (!node_join_.failure()) {
    if (request.turn->passed()) return false;
    if (lane.waited < std::min(kLongestWaitForTurn, seat_.roster.timeout / 2)) return true;
  }
  withdraw_offer(request);
  return false;
}

std::vector<Rank> Member::others_in(const LaneKey& key) const {
  if (key.kind != LaneKind::kGroup) return {key.other};
  std::vector<Rank> others(seat_.roster.size());
  std::iota(others.begin(), others.end(), 0);
  others.erase(others.begin() + seat_.rank);
  return others;
}

Header Member::header_for(const LaneKey& key) const {
  return {.lane = key.kind, .from = std::uint16_t(seat_.rank), .tag = key.tag};
}

// A peer that has left without making the lane's first call, if there is one.
Rank Member::departed_from(const LaneKey& key, const Lane& lane) const {
  if (departures_ == 0) return kNoRank;
  for (const Rank other : others_in(key)) {
    if (presence_[other] == Presence::kGone && !lane.arrivals.contains(other)) return other;
  }
  return kNoRank;
}

void Member::pump(LaneKey key) {
  const auto found = lanes_.find(key);
  if (found == lanes_.end()) return;
  Lane& lane = found->second;
  while (!lane.requests.empty() && step(key, lane)) {
  }
  if (lane.requests.empty() && lane.arrivals.empty()) lanes_.erase(found);
}

void Member::pump_all() {
  for (auto next = lanes_.begin(); next != lanes_.end();) pump((next++)->first);
}

// Takes the lane's first call as far as it can go, and says whether that was to its end.
bool Member::step(const LaneKey& key, Lane& lane) {
  if (std::shared_ptr<Fence>& fence = lane.requests.front().earlier_work) {
    if (!fence->passed()) return false;
    fence = nullptr;
  }
  if (!lane.agreed) {
    // No later call of this lane can succeed either, so it need not stay in step.
    if (const Rank departed = departed_from(key, lane); departed != kNoRank) {
      finish(lane, Error(ErrorKind::kPeer, lane.requests.front().call.operation, ": ",
                         seat_.roster.name(departed), " has left the group; form a new one"));
      return true;
    }
    if (!lane.declared && awaits_turn(lane)) return false;
    if (!lane.declared) declare(key, lane);
    const std::size_t others = key.kind == LaneKind::kGroup ? seat_.roster.size() - 1 : 1;
    if (lane.arrivals.size() < others) return false;
    if (std::optional<Error> mismatch = decide(lane)) {
      finish(lane, std::move(mismatch));
      return true;
    }
  }
  if (!begin_exchange(key, lane) || !run(lane)) return false;
  finish(lane, std::nullopt);
  return true;
}

void Member::declare(const LaneKey& key, Lane& lane) {
  const Request& request = lane.requests.front();
  const std::string bytes = request.call.encode();
  Header header = header_for(key);
  header.kind = Kind::kDeclaration;
  for (const Rank other : others_in(key)) {
    header.to = other;
    seat_.link.send(header, bytes);
  }
  lane.declared = true;
  if (!is_eager(request)) return;
  Declaration presumed = request.call;
  if (presumed.operation == Operation::kBroadcast) presumed.root = seat_.rank;
  lane.exchange.emplace(seat_, presumed, request.operands, header_for(key));
}

std::optional<Error> Member::decide(Lane& lane) {
  Queued& request = lane.requests.front();
  std::vector<Declared> all = {{seat_.rank, &request.call}};
  for (const auto& [rank, arrivals] : lane.arrivals) all.push_back({rank, &arrivals.front().call});
  std::ranges::sort(all, {}, &Declared::rank);
  try {
    request.call = agree(all, seat_.rank, seat_.roster);
  } catch (const Error& error) {
    return error;
  }
  if (request.call.learns) provide_outputs(request);
  if (!request.call.has_node_collective()) withdraw_offer(request);
  lane.agreed = true;
  lane.waited = {};
  return std::nullopt;
}

// Says whether it has begun. The first call that uses the node's collective waits for that to
// start.
bool Member::begin_exchange(const LaneKey& key, Lane& lane) {
  if (lane.begun) return true;
  Queued& request = lane.requests.front();
  if (request.call.has_node_collective() && !node_join_.advance(lane.waited)) return false;
  if (const auto& why = node_join_.failure(); why && request.call.has_node_collective()) {
    withdraw_offer(request);
    request.notice = concat("its devices can't exchange tensors directly, so this group's ",
                            "collectives go through host memory, which is slower. ", *why);
  }
  if (!lane.exchange) lane.exchange.emplace(seat_, request.call, request.operands, header_for(key));
  lane.begun = true;
  lane.waited = {};
  if (lane.exchange) lane.exchange->begin();
  return true;
}

bool Member::run(Lane& lane) {
  if (!lane.exchange) return false;
  Exchange& exchange = *lane.exchange;
  if (exchange.poll()) return true;
  Runner* const runner = exchange.runner();
  if (runner == nullptr || std::exchange(lane.caught_up, true)) return false;
  for (auto& [rank, arrivals] : lane.arrivals) {
    for (const auto& [header, payload] : std::exchange(arrivals.front().held, {}))
      hand_over(*runner, header, payload);
  }
  return exchange.poll();
}

void Member::finish(Lane& lane, std::optional<Error> failure) {
  Queued request = std::move(lane.requests.front());
  lane.requests.pop_front();
  if (lane.requests.empty()) --busy_lanes_;
  const bool spoiled = failure && lane.agreed;
  lane.exchange.reset();
  lane.declared = lane.agreed = lane.begun = lane.caught_up = false;
  lane.waited = {};
  for (auto next = lane.arrivals.begin(); next != lane.arrivals.end();) {
    --arrivals_from_[next->first];
    next->second.erase(next->second.begin());
    next = next->second.empty() ? lane.arrivals.erase(next) : std::next(next);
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
  if (failure_ || presence_[seat_.rank] != Presence::kHere) return;
  if (header.kind == Kind::kInvitation || header.kind == Kind::kJoined) {
    node_join_.receive(header, payload);
    return pump_all();
  }
  LaneKey key{LaneKind::kGroup, kNoRank, 0};
  if (header.lane != LaneKind::kGroup) {
    key = {header.lane == LaneKind::kSending ? LaneKind::kReceiving : LaneKind::kSending,
           header.from, header.tag};
  }
  if (header.kind == Kind::kDeclaration) {
    take_declaration(key, header.from, payload);
  } else {
    take_data(key, header, payload);
  }
  pump(key);
}

void Member::take_declaration(const LaneKey& key, Rank from, std::string_view payload) {
  Declaration call = Declaration::decode(payload);
  const bool fits = key.kind == LaneKind::kGroup
                        ? !call.is_pairwise()
                        : call.operation == (key.kind == LaneKind::kSending ? Operation::kReceive
                                                                            : Operation::kSend);
  if (!fits) throw Error(ErrorKind::kProtocol, "a call is in the wrong lane");
  std::vector<Arrival>& arrivals = lanes_[key].arrivals[from];
  arrivals.push_back({std::move(call)});
  if (++arrivals_from_[from] > 2 * kMaxLanes || arrivals.size() > 2)
    throw Error(ErrorKind::kProtocol, "it is too many calls ahead");
}

// Data belongs to its sender's latest declaration. If that call is over here, it is not needed.
void Member::take_data(const LaneKey& key, const Header& header, std::string_view payload) {
  const auto lane = lanes_.find(key);
  if (lane == lanes_.end()) return;
  const auto arrivals = lane->second.arrivals.find(header.from);
  if (arrivals == lane->second.arrivals.end()) return;
  const bool current = arrivals->second.size() == 1 && lane->second.declared;
  if (std::optional<Exchange>& exchange = lane->second.exchange;
      current && lane->second.caught_up && exchange) {
    lane->second.waited = {};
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
  seat_.link.send(
      {.kind = Kind::kFarewellHeard, .from = std::uint16_t(seat_.rank), .to = std::uint16_t(from)},
      {});
  pump_all();
}

void Member::resume() {
  guarded(seat_.rank, [&] {
    for (auto& [key, lane] : lanes_) {
      if (Runner* const runner = lane.exchange ? lane.exchange->runner() : nullptr)
        runner->resume();
    }
    pump_all();
  });
}

bool Member::needs_polling() const {
  return std::ranges::any_of(lanes_, [](const auto& entry) {
    const Lane& lane = entry.second;
    if (lane.exchange) return lane.exchange->needs_polling();
    if (lane.requests.empty()) return false;
    const Queued& first = lane.requests.front();
    // Without an exchange, a call that is agreed waits for its node to join.
    return first.earlier_work || lane.agreed || (first.turn && !lane.declared);
  });
}

Error Member::timed_out(const LaneKey& key, Lane& lane) const {
  const Operation operation = lane.requests.front().call.operation;
  const std::string time =
      concat(std::chrono::duration<double>(seat_.roster.timeout).count(), " s");
  const std::string self = seat_.roster.name(seat_.rank);
  if (lane.agreed) {
    const Runner* const runner = lane.exchange ? lane.exchange->runner() : nullptr;
    return Error(ErrorKind::kPeer, operation, " has made no progress for ", time, ": ", self,
                 " waits for ",
                 runner != nullptr ? seat_.roster.name(runner->awaited()) : "its node's devices");
  }
  std::vector<std::string> late;
  for (const Rank other : others_in(key)) {
    if (!lane.arrivals.contains(other)) late.push_back(seat_.roster.name(other));
  }
  return Error(ErrorKind::kPeer, enumerate(late), " did not join the ", operation, " of ", self,
               " within ", time, "; see that all peers make the same calls, or allow more time");
}

void Member::tick(std::chrono::milliseconds elapsed) {
  for (auto& [key, lane] : lanes_) {
    if (lane.requests.empty() || lane.requests.front().earlier_work) continue;
    // A call may have begun just before a tick, so it is late only at the one after its time.
    if (std::exchange(lane.waited, lane.waited + elapsed) >= seat_.roster.timeout)
      return fail(timed_out(key, lane));
  }
}

void Member::lose(Rank peer, std::string_view how) {
  unheard_.erase(peer);
  if (presence_[peer] == Presence::kHere && presence_[seat_.rank] == Presence::kHere)
    fail(Error(ErrorKind::kPeer, seat_.roster.name(peer), " ", how));
  go_on_leaving();
}

void Member::tell_all(Kind kind, std::string_view payload) {
  for (const Rank other : others_in({LaneKind::kGroup, kNoRank, 0})) {
    seat_.link.send({.kind = kind, .from = std::uint16_t(seat_.rank), .to = std::uint16_t(other)},
                    payload);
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
  seat_.node_collective = nullptr;  // First, so that it stops touching the calls' memory.
  for (auto& [key, lane] : lanes_) {
    while (!lane.requests.empty()) finish(lane, why);
  }
  lanes_.clear();
  go_on_leaving();
}

void Member::leave(std::function<void()> done) {
  if (has_left()) return done();
  leavers_.push_back(std::move(done));
  go_on_leaving();
}

void Member::go_on_leaving() {
  if (leavers_.empty() || busy_lanes_ > 0) return;
  Presence& own = presence_[seat_.rank];
  if (own == Presence::kHere && !failure_) {
    own = Presence::kLeaving;
    for (const Rank other : others_in({LaneKind::kGroup, kNoRank, 0})) {
      if (presence_[other] == Presence::kHere) unheard_.insert(other);
    }
    tell_all(Kind::kFarewell, {});
  }
  if (!unheard_.empty() && !failure_) return;
  own = Presence::kGone;
  seat_.node_collective = nullptr;
  lanes_.clear();
  for (const auto& done : std::exchange(leavers_, {})) done();
}

}  // namespace teletensor::collective
