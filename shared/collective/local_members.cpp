#include "shared/collective/local_members.h"

#include <utility>

namespace teletensor::collective {
namespace {

// Small, so that a chunk is still in the processor's cache when it is delivered.
constexpr std::size_t kFullQueueBytes = 2 * kMaxPayloadBytes;
constexpr int kMessagesAtOnce = 64;

}  // namespace

LocalMembers::LocalMembers(Roster roster, const std::map<Rank, Backend*>& backends, Fabric* remote)
    : roster_(std::move(roster)),
      nodes_(nodes_of(roster_)),
      remote_(remote),
      is_here_(roster_.size()) {
  for (const auto& [rank, backend] : backends) is_here_[rank] = true;
  for (const auto& [rank, backend] : backends)
    members_.try_emplace(rank, roster_, nodes_, rank, *backend, static_cast<Fabric&>(*this));
}

void LocalMembers::send(const Header& header, std::string_view payload) {
  if (!is_here_[header.to]) return remote_->send(header, payload);
  queue_.emplace_back(header, payload);
  queued_bytes_ += payload.size();
}

bool LocalMembers::has_room(Rank to) {
  if (!is_here_[to]) return remote_->has_room(to);
  was_full_ |= queued_bytes_ >= kFullQueueBytes;
  return queued_bytes_ < kFullQueueBytes;
}

bool LocalMembers::deliver_some() {
  for (int i = 0; i < kMessagesAtOnce && !queue_.empty(); ++i) {
    const auto [header, payload] = std::move(queue_.front());
    queue_.pop_front();
    queued_bytes_ -= payload.size();
    members_.at(header.to).receive(header, payload);
    if (queue_.empty() && std::exchange(was_full_, false)) {
      for (auto& [rank, member] : members_) member.resume();
    }
  }
  return !queue_.empty();
}

}  // namespace teletensor::collective
