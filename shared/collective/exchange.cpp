#include "shared/collective/exchange.h"

#include <algorithm>

namespace teletensor::collective {

Exchange::Exchange(Seat& seat, const Declaration& call, Operands operands, const Header& header)
    : seat_(seat), call_(call), operands_(std::move(operands)), header_(header) {
  if (!call_.has_node_collective) start_schedule();
}

void Exchange::start_schedule() {
  stage_ = Stage::kSchedule;
  runner_.emplace(make_schedule(call_, seat_.nodes, seat_.rank), call_, seat_.roster.size(),
                  operands_, seat_.backend, seat_.link, header_);
}

std::size_t Exchange::leader_index() const {
  const std::vector<Rank>& node = node_of(seat_.nodes, seat_.rank);
  return std::ranges::find(node, leader_of(node, call_.root)) - node.begin();
}

void Exchange::begin() {
  if (!call_.has_node_collective || call_.operation == Operation::kBroadcast) {
    if (!runner_) start_schedule();
    if (runner_) runner_->begin();
    return;
  }
  const Region own = operands_.inputs.front();
  Region sum;
  if (leader_of(node_of(seat_.nodes, seat_.rank), call_.root) == seat_.rank) {
    if (operands_.outputs.empty() && own.size_bytes > 0)
      node_sum_ = seat_.backend.allocate(seat_.roster.entries[seat_.rank].device, own.size_bytes);
    sum = operands_.outputs.empty() ? Region{node_sum_.get(), 0, own.size_bytes}
                                    : operands_.outputs.front();
    operands_.inputs.front() = sum;
  }
  const Reduction reduction =
      call_.reduction == Reduction::kMean ? Reduction::kSum : call_.reduction;
  stage_ = Stage::kNodeReduce;
  seat_.node_collective->reduce(own, sum, call_.dtype, reduction, leader_index());
}

bool Exchange::poll() {
  if (stage_ == Stage::kNodeReduce) {
    if (!seat_.node_collective->finished()) return false;
    start_schedule();
    if (runner_) runner_->begin();
  }
  if (stage_ == Stage::kSchedule) {
    if (!runner_ || !runner_->finished()) return false;
    if (!call_.has_node_collective || call_.operation == Operation::kReduce) return true;
    stage_ = Stage::kNodeBroadcast;
    const auto& data = operands_.outputs.empty() ? operands_.inputs : operands_.outputs;
    seat_.node_collective->broadcast(data.front(), leader_index());
  }
  return seat_.node_collective->finished();
}

}  // namespace teletensor::collective
