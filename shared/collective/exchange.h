// The data phase of one call at one peer: the backend's own reduction within the node if it has
// one, the schedule, and then the backend's own broadcast. For one thread at a time.
#pragma once

#include "shared/collective/runner.h"

namespace teletensor::collective {

// What a peer's calls all have in common.
struct Seat {
  const Roster& roster;
  const Nodes& nodes;
  Rank rank;
  Backend& backend;
  Link& link;
  std::unique_ptr<NodeCollective> node_collective;
};

class Exchange {
 public:
  // The call has its root and outputs. Until `begin` it only sends what it has.
  Exchange(Seat& seat, const Declaration& call, Operands operands, const Header& header);

  void begin();
  // Moves on from each stage that is complete, and says whether all are.
  bool poll();

  // Null unless the schedule is running, and so can take chunks.
  Runner* runner() { return stage_ == Stage::kSchedule && runner_ ? &*runner_ : nullptr; }
  // Whether it waits for the backend, which only `poll` will notice.
  bool needs_polling() const { return stage_ != Stage::kSchedule; }

 private:
  enum class Stage : std::uint8_t { kSchedule, kNodeReduce, kNodeBroadcast };

  void start_schedule();
  std::size_t leader_index() const;

  Seat& seat_;
  Declaration call_;
  Operands operands_;
  Header header_;
  Stage stage_ = Stage::kSchedule;
  std::unique_ptr<Buffer> node_sum_;  // For a leader that gets no result.
  std::optional<Runner> runner_;
};

}  // namespace teletensor::collective
