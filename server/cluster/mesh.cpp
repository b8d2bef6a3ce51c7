#include "server/cluster/mesh.h"

#include <algorithm>
#include <thread>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using collective::Header;
using collective::Member;
using collective::Rank;

// A broken group's links get this long to carry the reason, before the client hears and may exit.
constexpr auto kLastWordsTime = 1s;
constexpr auto kSpinTime = 2ms;

}  // namespace

Mesh::Mesh(PeerNetwork& network, collective::Roster roster, const std::string& own_pin,
           Backend& backend)
    : network_(network), link_of_(roster.size()) {
  std::map<Rank, Backend*> own;
  for (Rank rank = 0; rank < roster.size(); ++rank) {
    if (roster.entries[rank].pin == own_pin) own[rank] = &backend;
  }
  members_ = std::make_unique<collective::LocalMembers>(std::move(roster), own,
                                                        static_cast<Fabric*>(this));
  std::map<std::string_view, PeerLink*> by_pin;
  for (Rank rank = 0; rank < link_of_.size(); ++rank) {
    if (own.contains(rank)) continue;
    const collective::Entry& entry = members_->roster().entries[rank];
    PeerLink*& link = by_pin[entry.pin];
    if (link == nullptr) {
      links_.push_back(std::make_unique<PeerLink>(network, static_cast<Listener&>(*this),
                                                  members_->roster(), entry));
      link = links_.back().get();
    }
    link_of_[rank] = link;
  }
}

void Mesh::join(Rank rank, Done joined, Done broken) {
  if (!members_->all().contains(rank) || callbacks_.contains(rank))
    throw Error(ErrorKind::kValue, "rank ", rank, " of that group is not this session's to join");
  callbacks_.emplace(rank, JoinCallbacks{std::move(joined), std::move(broken)});
  settle_soon();
}

Member& Mesh::joined_member(Rank rank) {
  if (!callbacks_.contains(rank))
    throw Error(ErrorKind::kValue, "this session has not joined that group as rank ", rank);
  settle_soon();
  return members_->all().at(rank);
}

void Mesh::start(Rank rank, collective::Request& request) {
  joined_member(rank).start(std::move(request));
}

void Mesh::leave(Rank rank, const Done& done) {
  joined_member(rank).leave([done] { done({}); });
}

void Mesh::abort(Rank rank, const std::string& why) {
  joined_member(rank).fail(Error(ErrorKind::kPeer, members_->roster().name(rank), " ", why));
}

PeerLink* Mesh::link_awaiting(const std::string& pin) {
  for (const auto& link : links_) {
    if (link->pin() == pin && link->takes_connection()) return link.get();
  }
  return nullptr;
}

void Mesh::send(const Header& header, std::string_view payload) {
  link_of_[header.to]->send(header, payload);
}

bool Mesh::has_room(Rank to) { return link_of_[to]->has_room(); }

void Mesh::on_frame(PeerLink& link, const Header& header, std::string_view payload) {
  const auto member = members_->all().find(header.to);
  if (member == members_->all().end() || header.from >= link_of_.size() ||
      link_of_[header.from] != &link || header.kind > Header::Kind::kJoined ||
      header.queue > collective::QueueKind::kReceiving) {
    return on_loss(link, "broke the protocol: a frame is not from it, or not for this worker");
  }
  member->second.receive(header, payload);
  settle_soon();
}

void Mesh::on_change() {
  changed_ = true;
  settle_soon();
}

void Mesh::on_loss(PeerLink& link, std::string_view how) {
  for (Rank peer = 0; peer < link_of_.size(); ++peer) {
    if (link_of_[peer] != &link) continue;
    for (auto& [rank, member] : members_->all()) member.lose(peer, how);
  }
  settle_soon();
}

void Mesh::settle_soon() {
  if (!std::exchange(settling_, true)) tasks_.add(kj::evalLater([this] { settle(); }));
}

// Does what the latest events have made due.
void Mesh::settle() {
  if (std::exchange(changed_, false)) {
    for (auto& [rank, member] : members_->all()) member.resume();
  }
  settling_ = members_->deliver_some();
  // After the sockets have had their turn.
  if (settling_) tasks_.add(kj::evalLast([this] { settle(); }));
  for (const auto& link : links_) link->flush();
  report();
  poll_backend();
}

// A GPU's small calls end within microseconds, and the loop's timers count milliseconds.
void Mesh::poll_backend() {
  const auto polls = [](const auto& entry) { return entry.second.needs_polling(); };
  const auto now = std::chrono::steady_clock::now();
  if (!std::ranges::any_of(members_->all(), polls)) {
    polling_since_.reset();
    return;
  }
  if (!polling_since_) polling_since_ = now;
  if (std::exchange(polling_, true)) return;
  auto pause = now - *polling_since_ < kSpinTime ? kj::evalLast([] { std::this_thread::yield(); })
                                                 : network_.loop().after(1ms);
  tasks_.add(pause.then([this] {
    polling_ = false;
    on_change();
  }));
}

void Mesh::report() {
  for (auto& [rank, callbacks] : callbacks_) {
    const Member& member = members_->all().at(rank);
    const bool ended = member.failure() || member.has_left();
    if (callbacks.joined && (std::ranges::all_of(links_, &PeerLink::is_up) || member.has_left() ||
                             since_failure_ >= kLastWordsTime)) {
      std::exchange(callbacks.joined, nullptr)({member.failure()});
    }
    if (callbacks.broken && ended) std::exchange(callbacks.broken, nullptr)({member.failure()});
  }
}

void Mesh::tick(std::chrono::milliseconds elapsed) {
  for (const auto& link : links_) link->tick(elapsed);
  bool failed = false;
  bool left = true;
  for (auto& [rank, member] : members_->all()) {
    member.tick(elapsed);
    failed |= member.failure().has_value();
    // One that has not joined by the time the group breaks may never do so.
    left &= member.has_left() || (member.failure() && !callbacks_.contains(rank));
  }
  if (failed) since_failure_ += elapsed;
  since_left_ = left ? since_left_ + elapsed : 0ms;
  if (!settling_) settle();
}

bool Mesh::is_in_use() const {
  return !std::ranges::all_of(members_->all(),
                              [](const auto& own) { return own.second.has_left(); });
}

bool Mesh::is_over() const { return since_left_ > (since_failure_ > 0ms ? kLastWordsTime : 0s); }

}  // namespace teletensor::server
