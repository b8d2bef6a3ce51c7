#include "shared/collective/roster.h"

#include <algorithm>

#include "shared/base/error.h"

namespace teletensor::collective {
namespace {

// Remote peers don't tell what kind of device their servers have.
bool can_mix(const Entry& one, const Entry& other) {
  const auto is_native_and_local = [](const Entry& entry) {
    return entry.node.empty() && entry.backend != "libtorch";
  };
  return one.backend == other.backend || (is_native_and_local(one) && is_native_and_local(other));
}

}  // namespace

std::string Roster::name(Rank rank) const {
  const Entry& entry = entries.at(rank);
  return concat(calls_peers_ranks ? "rank " : "peer ", entry.id,
                entry.address.empty() ? "" : " (on " + printable(entry.address) + ")");
}

Nodes nodes_of(const Roster& roster) {
  Nodes nodes;
  std::map<std::string_view, std::size_t> index_of;
  for (Rank rank = 0; rank < roster.size(); ++rank) {
    const auto [found, added] = index_of.emplace(roster.entries[rank].node, nodes.size());
    if (added) nodes.emplace_back();
    nodes[found->second].push_back(rank);
  }
  return nodes;
}

std::map<std::string, std::uint32_t> Assembly::vacancies() const {
  std::map<std::string, std::uint32_t> by_node;
  for (const auto& [id, peer] : by_id_)
    --by_node.emplace(peer.entry.node, peer.num_devices).first->second;
  return by_node;
}

void Assembly::add(const Entry& entry, const CollectiveConfig& config) {
  const auto require = [&](bool condition, const auto&... why) {
    if (!condition) throw Error(ErrorKind::kValue, "peer ", entry.id, " can't register: ", why...);
  };
  const auto shown = [](std::optional<std::uint32_t> count) {
    return count ? concat(*count) : "unset";
  };
  require(!by_id_.contains(entry.id),
          "that id is already in the group; give each peer an id of its own, across all nodes");
  for (const auto& [id, other] : by_id_) {
    require(can_mix(other.entry, entry), "its backend is ", printable(entry.backend),
            ", but that of peer ", id, " is ", printable(other.entry.backend), "; ", kMixingRule);
    if (other.num_nodes != config.num_nodes) {
      require(false, "its num_nodes is ", shown(config.num_nodes), ", but that of peer ", id,
              " is ", shown(other.num_nodes), "; all nodes must agree on it");
    }
    require(other.entry.node != entry.node || other.num_devices == config.num_devices,
            "its num_devices is ", config.num_devices, ", but that of peer ", id,
            " on the same node is ", other.num_devices, "; a node's peers must agree on it");
  }
  const auto by_node = vacancies();
  if (const auto own = by_node.find(entry.node); own != by_node.end()) {
    require(own->second > 0, "its node already has its ", config.num_devices,
            " peers; raise num_devices, name another group, or finish the old peers first");
  } else if (!by_node.empty()) {
    require(config.num_nodes.has_value(),
            "it is on another server than the peers before it; for a group of several nodes, take "
            "each peer's config from configs_for");
    require(by_node.size() < config.num_nodes, "the group already has its ", by_node.size(),
            " nodes; raise num_nodes, name another group, or finish the old peers first");
  }
  require(by_id_.size() < kMaxPeers, "a group can have at most ", kMaxPeers, " peers");
  by_id_.emplace(entry.id, Registration{entry, config.num_devices, config.num_nodes});
}

bool Assembly::complete() const {
  const auto by_node = vacancies();
  return !empty() && by_node.size() == by_id_.begin()->second.num_nodes.value_or(1) &&
         std::ranges::all_of(by_node, [](const auto& node) { return node.second == 0; });
}

std::string Assembly::describe() const {
  if (empty()) return "no peer has registered";
  std::vector<std::string> ids;
  ids.reserve(by_id_.size());
  for (const auto& [id, peer] : by_id_) ids.push_back(concat(id));
  std::string text = concat("only ", ids.size() == 1 ? "peer " : "peers ", enumerate(ids),
                            ids.size() == 1 ? " has" : " have", " registered");
  const auto by_node = vacancies();
  if (const auto nodes = by_id_.begin()->second.num_nodes)
    text += concat(", on ", by_node.size(), " of ", *nodes, " nodes");
  for (const auto& [id, peer] : by_id_) {
    if (const std::uint32_t missing = by_node.at(peer.entry.node); missing > 0) {
      return concat(text, "; the node of peer ", id, " lacks ", missing, " of its ",
                    peer.num_devices);
    }
  }
  return text;
}

std::vector<Entry> Assembly::entries() const {
  std::vector<Entry> all;
  all.reserve(by_id_.size());
  for (const auto& [id, peer] : by_id_) all.push_back(peer.entry);
  return all;
}

std::string enumerate(const std::vector<std::string>& names) {
  constexpr std::size_t kMostShown = 8;
  const std::size_t shown = std::min(names.size(), kMostShown);
  std::string text;
  for (std::size_t i = 0; i < shown; ++i)
    text += (i == 0 ? "" : i + 1 == names.size() ? " and " : ", ") + names[i];
  return shown < names.size() ? concat(text, " and ", names.size() - shown, " more") : text;
}

}  // namespace teletensor::collective
