#include "shared/collective/node_join.h"

#include <algorithm>
#include <utility>

#include "shared/base/error.h"

namespace teletensor::collective {
namespace {

constexpr std::chrono::milliseconds kJoinTime = std::chrono::minutes(1);
constexpr std::size_t kMaxReasonChars = 1024;

}  // namespace

bool NodeJoin::advance(std::chrono::milliseconds waited) {
  const std::vector<Rank>& node = node_of(context_.nodes, context_.rank);
  if (failure_ || joined_.contains(context_.rank)) return failure_ || joined_.size() == node.size();
  try {
    // Not before a call needs it, since joining costs time and device memory.
    if (node.front() == context_.rank && !std::exchange(invited_, true)) {
      const std::string invitation = context_.node_collective->invite();
      tell_node(Header::Kind::kInvitation, invitation);
      context_.node_collective->join(invitation);
    }
    if (context_.node_collective->has_joined()) {
      joined_.insert(context_.rank);
      tell_node(Header::Kind::kJoined, {});
    } else if (waited >= std::min(kJoinTime, context_.roster.timeout / 2)) {
      throw Error(ErrorKind::kPeer, "joining the node's devices took too long");
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kSessionEnded) throw;
    const std::string why = concat(context_.roster.name(context_.rank), ": ", error.what());
    tell_node(Header::Kind::kJoined, why);
    give_up(why);
  }
  return failure_ || joined_.size() == node.size();
}

void NodeJoin::receive(const Header& header, std::string_view payload) {
  if (failure_) return;
  const std::vector<Rank>& node = node_of(context_.nodes, context_.rank);
  const bool invites = header.kind == Header::Kind::kInvitation;
  const bool is_due =
      invites ? header.from == node.front() && !std::exchange(invited_, true)
              : std::ranges::binary_search(node, header.from) && !joined_.contains(header.from);
  if (!context_.node_collective || !is_due)
    throw Error(ErrorKind::kProtocol, "it spoke out of turn about joining its node's devices");
  if (invites) {
    context_.node_collective->join(payload);
  } else if (payload.empty()) {
    joined_.insert(header.from);
  } else {
    give_up(std::string(payload.substr(0, kMaxReasonChars)));
  }
}

void NodeJoin::tell_node(Header::Kind kind, std::string_view payload) {
  for (const Rank other : node_of(context_.nodes, context_.rank)) {
    if (other == context_.rank) continue;
    context_.fabric.send(
        {.kind = kind, .from = std::uint16_t(context_.rank), .to = std::uint16_t(other)}, payload);
  }
}

void NodeJoin::give_up(std::string why) {
  failure_ = std::move(why);
  context_.node_collective = nullptr;
}

}  // namespace teletensor::collective
