// An Exchange is the data phase of one call at one peer: the schedule, between the rounds of the
// backend's own collective if the node has one. It is for one thread at a time.
#pragma once

#include "shared/collective/node_plan.h"

namespace teletensor::collective {

// What a peer's calls all have in common.
struct RankContext {
  const Roster& roster;
  const Nodes& nodes;
  Rank rank;
  Backend& backend;
  Fabric& fabric;
  std::unique_ptr<NodeCollective> node_collective;
};

class Exchange {
 public:
  // The call has its root and outputs. Until `begin` it only sends what it has.
  Exchange(RankContext& context, Declaration call, const Operands& operands, const Header& header);

  void begin();
  // Moves on from each stage that is complete, and says whether all are.
  bool poll();

  // Null unless the schedule is running, and so can take chunks.
  Runner* runner() { return stage_ == Stage::kSchedule && runner_ ? &*runner_ : nullptr; }
  // Whether it waits for the backend, which only `poll` will notice.
  bool needs_polling() const { return stage_ != Stage::kSchedule; }

 private:
  enum class Stage : std::uint8_t { kNewMemory, kNodeBefore, kSchedule, kNodeAfter };

  void start_schedule();
  void start_round(Stage stage, const NodeRound& round);
  bool round_has_finished() const;

  RankContext& context_;
  Declaration call_;
  Header header_;
  Stage stage_ = Stage::kNewMemory;
  NodePlan plan_;
  std::vector<std::unique_ptr<Buffer>> scratch_;
  // A device may hand out memory that its earlier work is still using.
  std::unique_ptr<Fence> new_memory_;
  std::optional<Runner> runner_;
};

}  // namespace teletensor::collective
