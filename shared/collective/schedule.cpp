#include "shared/collective/schedule.h"

#include <algorithm>

#include "shared/collective/routes.h"

namespace teletensor::collective {
namespace {

using enum Step::Kind;

class Planner {
 public:
  Planner(const Declaration& call, const Nodes& nodes, Rank self)
      : call_(call), nodes_(nodes), node_(node_of(nodes, self)), self_(self) {
    for (const auto& node : nodes) peers_ += node.size();
  }

  Schedule plan() {
    if (call_.has_node_collective() && nodes_.size() == 1) return {};
    switch (call_.operation) {
      case Operation::kAllReduce:
      case Operation::kReduce:
      case Operation::kBroadcast:
        plan_uncut_tensor();
        break;
      case Operation::kAllGather:
      case Operation::kReduceScatter:
        for (Rank owner = 0; owner < peers_; ++owner) plan_share(owner);
        schedule_.width = peers_;
        break;
      case Operation::kSend:
        add_transfer(self_, call_.root, 0, 0);
        break;
      case Operation::kReceive:
        add_transfer(call_.root, self_, 0, 0);
        break;
      case Operation::kBarrier:  // The declarations are the barrier.
        break;
      default:
        plan_transfers();
        schedule_.width = peers_;
    }
    return std::move(schedule_);
  }

 private:
  Piece& add(std::uint32_t id, std::optional<std::size_t> input, std::optional<std::size_t> output,
             std::int64_t items) {
    return schedule_.pieces.emplace_back(Piece{id, input, output, 0, items * call_.item_bytes()});
  }

  void flow_up(Piece& piece, const Family& family, bool is_top) const {
    for (const Rank child : family.children) piece.steps.push_back({kReduce, child});
    if (family.parent != kNoRank) {
      piece.steps.push_back({kSend, family.parent});
    } else if (is_top) {
      finish_mean(piece);
    }
  }

  static void flow_down(Piece& piece, const Family& family) {
    if (family.parent != kNoRank) piece.steps.push_back({kReceive, family.parent});
    for (const Rank child : family.children) piece.steps.push_back({kSend, child});
  }

  void finish_mean(Piece& piece) const {
    if (call_.reduction == Reduction::kMean) piece.steps.push_back({kDivide});
  }

  // Up within each node, up and down among the nodes' leaders, then down within each node. In a
  // group of one node, all of its peers are at the top.
  void plan_uncut_tensor() {
    const bool up = call_.operation != Operation::kBroadcast;
    const bool down = call_.operation != Operation::kReduce;
    const bool flat = nodes_.size() == 1 && !call_.has_node_collective();
    const bool has_lower = !flat && !call_.has_node_collective();
    const Rank leader = leader_of(node_, call_.root);
    const bool at_top = flat || self_ == leader;
    if (!at_top && !has_lower) return;

    std::vector<Rank> top = flat ? node_ : std::vector<Rank>();
    for (std::size_t i = 0; !flat && i < nodes_.size(); ++i)
      top.push_back(leader_of(nodes_[i], call_.root));
    const auto only = [](const Shape& counts) {
      return counts.empty() ? std::nullopt : std::optional<std::size_t>(0);
    };
    const std::int64_t items = (call_.inputs.empty() ? call_.outputs : call_.inputs).front();
    const std::uint64_t size_bytes = items * call_.item_bytes();
    const Strategy asked = nodes_.size() == 1 ? call_.local : call_.global;
    const Strategy upper = resolve(asked, top.size(), size_bytes, up && down);
    const Strategy lower = resolve(call_.local, node_.size(), size_bytes, false);
    // Two peers that swap a small tensor need one hop, not two.
    const bool swaps = up && down && top.size() == 2 && asked == Strategy::automatic() &&
                       size_bytes <= kSmallBytes;

    const std::uint32_t width = upper.kind == Strategy::Kind::kRing ? top.size() : 1;
    const std::uint64_t element_bytes = info(call_.dtype).size_bytes;
    const std::uint64_t elements = size_bytes / element_bytes;
    const auto start_bytes = [&](std::uint64_t id) {
      return ((elements / width * id) + std::min(elements % width, id)) * element_bytes;
    };
    schedule_.width = width;
    for (std::uint32_t id = 0; id < width; ++id) {
      Piece& piece = add(id, only(call_.inputs), only(call_.outputs), 0);
      piece.offset_bytes = start_bytes(id);
      piece.size_bytes = start_bytes(id + 1) - piece.offset_bytes;
      const Rank root = up && down ? top[id] : call_.root;
      if (has_lower && up) flow_up(piece, family_of(self_, node_, leader, lower, Flow::kUp), false);
      if (at_top && swaps) {
        const Rank other = top[self_ == top[0] ? 1 : 0];
        piece.steps.push_back({kSend, other});
        piece.steps.push_back({self_ == top[0] ? kReduce : kReduceOnto, other});
        finish_mean(piece);
      } else if (at_top) {
        if (up) flow_up(piece, family_of(self_, top, root, upper, Flow::kUp), true);
        if (down) flow_down(piece, family_of(self_, top, root, upper, Flow::kDown));
      }
      if (has_lower && down) flow_down(piece, family_of(self_, node_, leader, lower, Flow::kDown));
    }
  }

  // One peer's share of an all-gather or a reduce-scatter. It crosses to each other node once, and
  // that node's peers take turns at relaying.
  void plan_share(Rank owner) {
    Family family;
    if (const Rank relay = relay_of(node_, owner); relay != self_) {
      if (call_.has_node_collective()) return;
      family.parent = relay;
    } else {
      if (self_ != owner) family.parent = owner;
      for (std::size_t i = 0; self_ == owner && i < nodes_.size(); ++i) {
        if (&nodes_[i] != &node_) family.children.push_back(relay_of(nodes_[i], owner));
      }
      if (!call_.has_node_collective())
        std::ranges::remove_copy(node_, std::back_inserter(family.children), self_);
    }

    const auto own = self_ == owner ? std::optional<std::size_t>(0) : std::nullopt;
    if (call_.operation == Operation::kAllGather) {
      flow_down(add(owner, own, owner, call_.outputs[owner]), family);
    } else {
      flow_up(add(owner, owner, own, call_.inputs[owner]), family, true);
    }
  }

  // Gather, scatter and all-to-all: each part goes straight to the one peer that it is for.
  void plan_transfers() {
    const Operation operation = call_.operation;
    const auto add_if_due = [&](Rank from, Rank to) {
      if (operation == Operation::kGather && to == call_.root) add_transfer(from, to, 0, from);
      if (operation == Operation::kScatter && from == call_.root) add_transfer(from, to, to, 0);
      if (operation == Operation::kAllToAll) add_transfer(from, to, to, from);
    };
    // Each starts with its next neighbour, so that they don't all crowd the first peer.
    for (Rank offset = 1; offset <= peers_; ++offset) {
      const Rank other = (self_ + offset) % peers_;
      if (call_.has_node_collective() && std::ranges::binary_search(node_, other)) continue;
      add_if_due(self_, other);
      if (other != self_) add_if_due(other, self_);
    }
  }

  void add_transfer(Rank from, Rank to, std::size_t input, std::size_t output) {
    if (from == to) {
      add(from, input, output, call_.inputs[input]);
    } else if (from == self_) {
      add(from, input, std::nullopt, call_.inputs[input]).steps = {{kSend, to}};
    } else {
      add(from, std::nullopt, output, call_.outputs[output]).steps = {{kReceive, from}};
    }
  }

  const Declaration& call_;
  const Nodes& nodes_;
  const std::vector<Rank>& node_;
  Rank self_;
  Rank peers_ = 0;
  Schedule schedule_;
};

}  // namespace

Rank leader_of(const std::vector<Rank>& node, Rank root) {
  return std::ranges::binary_search(node, root) ? root : node.front();
}

Rank relay_of(const std::vector<Rank>& node, Rank owner) {
  return std::ranges::binary_search(node, owner) ? owner : node[owner % node.size()];
}

const std::vector<Rank>& node_of(const Nodes& nodes, Rank rank) {
  return *std::ranges::find_if(
      nodes, [rank](const auto& node) { return std::ranges::binary_search(node, rank); });
}

Schedule make_schedule(const Declaration& call, const Nodes& nodes, Rank self) {
  return Planner(call, nodes, self).plan();
}

}  // namespace teletensor::collective
