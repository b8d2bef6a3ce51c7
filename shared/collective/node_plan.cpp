#include "shared/collective/node_plan.h"

#include <algorithm>

namespace teletensor::collective {
namespace {

using enum NodeStep::Kind;
using Scratch = std::function<Region(std::uint64_t)>;

class NodePlanner {
 public:
  NodePlanner(const Declaration& call, const Nodes& nodes, Rank self, const Operands& operands,
              const Scratch& scratch)
      : call_(call),
        node_(node_of(nodes, self)),
        self_(self),
        alone_(nodes.size() == 1),
        inputs_(operands.inputs),
        outputs_(operands.outputs),
        scratch_(scratch),
        plan_{{{}, call.dtype, call.reduction}, operands, {}} {
    // Among several nodes, the schedule divides.
    if (alone_ && call.reduction == Reduction::kMean) plan_.before.divisor = node_.size();
  }

  NodePlan plan() {
    if (call_.operation <= Operation::kBroadcast) {
      plan_uncut_tensor();
    } else if (call_.operation == Operation::kAllGather && are_one_block(outputs_)) {
      add(plan_.before, kAllGather, inputs_[0], block_of(outputs_), self_);
    } else if (call_.operation == Operation::kReduceScatter && are_one_block(inputs_)) {
      add(plan_.before, kReduceScatter, block_of(inputs_), outputs_[0], self_);
    } else if (call_.operation == Operation::kAllGather) {
      for (Rank owner = 0; owner < outputs_.size(); ++owner)
        spread(owner == self_ ? inputs_[0] : outputs_[owner], outputs_[owner],
               relay_of(node_, owner));
    } else if (call_.operation == Operation::kReduceScatter) {
      for (Rank owner = 0; owner < inputs_.size(); ++owner)
        collect(owner, owner == self_ ? outputs_[0] : Region(), relay_of(node_, owner));
    } else {
      plan_transfers();
    }
    return std::move(plan_);
  }

 private:
  void add(NodeRound& round, NodeStep::Kind kind, Region from, Region to, Rank peer) const {
    if (from.size_bytes == 0 && to.size_bytes == 0) return;
    round.steps.push_back(
        {kind, from, to, std::size_t(std::ranges::find(node_, peer) - node_.begin())});
  }

  // The peers have agreed on the parts' sizes, so all give the same answer.
  bool are_one_block(const std::vector<Region>& parts) const {
    return alone_ && call_.parts_adjoin && std::ranges::all_of(parts, [&](const Region& part) {
             return part.size_bytes == parts.front().size_bytes;
           });
  }

  static Region block_of(const std::vector<Region>& parts) {
    const Region& first = parts.front();
    return {first.buffer, first.offset_bytes, first.size_bytes * parts.size()};
  }

  // Reduces an input at the root, where the sum then stands for that input. It goes to `result`, if
  // the root has one.
  void collect(std::size_t input, Region result, Rank root) {
    const Region own = inputs_[input];
    if (root != self_ || own.size_bytes == 0) return add(plan_.before, kReduce, own, {}, root);
    plan_.between.inputs[input] = result.size_bytes > 0 ? result : scratch_(own.size_bytes);
    add(plan_.before, kReduce, own, plan_.between.inputs[input], root);
  }

  void spread(Region from, Region to, Rank root) {
    add(plan_.after, kBroadcast, root == self_ ? from : Region(), to, root);
  }

  void plan_uncut_tensor() {
    if (alone_ && call_.operation == Operation::kAllReduce)
      return add(plan_.before, kAllReduce, inputs_[0], outputs_[0], node_.front());
    const Rank leader = leader_of(node_, call_.root);
    if (call_.reduces()) collect(0, outputs_.empty() ? Region() : outputs_[0], leader);
    if (call_.operation == Operation::kReduce) return;
    const Region data = outputs_.empty() ? inputs_[0] : outputs_[0];
    spread(data, data, leader);
  }

  // Gather, scatter and all-to-all. A peer also sends its own part to itself.
  void plan_transfers() {
    const bool gathers = call_.operation == Operation::kGather;
    const bool scatters = call_.operation == Operation::kScatter;
    const auto is_due = [&](Rank from, Rank to) {
      return (!gathers || to == call_.root) && (!scatters || from == call_.root);
    };
    for (const Rank other : node_) {
      if (is_due(self_, other)) add(plan_.before, kSend, inputs_[gathers ? 0 : other], {}, other);
      if (is_due(other, self_))
        add(plan_.before, kReceive, {}, outputs_[scatters ? 0 : other], other);
    }
  }

  const Declaration& call_;
  const std::vector<Rank>& node_;
  Rank self_;
  bool alone_;
  const std::vector<Region>& inputs_;
  const std::vector<Region>& outputs_;
  const Scratch& scratch_;
  NodePlan plan_;
};

}  // namespace

NodePlan plan_node(const Declaration& call, const Nodes& nodes, Rank self, const Operands& operands,
                   const Scratch& scratch) {
  return NodePlanner(call, nodes, self, operands, scratch).plan();
}

}  // namespace teletensor::collective
