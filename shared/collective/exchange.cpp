#include "shared/collective/exchange.h"

namespace teletensor::collective {

Exchange::Exchange(RankContext& context, Declaration call, const Operands& operands,
                   const Header& header)
    : context_(context), call_(std::move(call)), header_(header), plan_{.between = operands} {
  std::vector<Region> fresh = call_.discovers_outputs ? operands.outputs : std::vector<Region>();
  if (call_.has_node_collective()) {
    plan_ =
        plan_node(call_, context_.nodes, context_.rank, operands, [&](std::uint64_t size_bytes) {
          scratch_.push_back(
              context_.backend.allocate(context_.roster.entries[context_.rank].device, size_bytes));
          return fresh.emplace_back(Region{scratch_.back().get(), 0, size_bytes});
        });
  }
  new_memory_ = context_.backend.fence(fresh);
  if (!new_memory_ && !call_.has_node_collective()) start_schedule();
}

void Exchange::start_schedule() {
  stage_ = Stage::kSchedule;
  runner_.emplace(make_schedule(call_, context_.nodes, context_.rank), call_,
                  context_.roster.size(), std::move(plan_.between), context_.backend,
                  context_.fabric, header_);
}

void Exchange::start_round(Stage stage, const NodeRound& round) {
  stage_ = stage;
  if (call_.has_node_collective()) context_.node_collective->start(round);
}

bool Exchange::round_has_finished() const {
  return !call_.has_node_collective() || context_.node_collective->finished();
}

void Exchange::begin() {
  if (runner_) runner_->begin();
}

bool Exchange::poll() {
  if (stage_ == Stage::kNewMemory) {
    if (new_memory_ && !new_memory_->passed()) return false;
    // Even with no steps, since the ends in one process launch each round together.
    start_round(Stage::kNodeBefore, plan_.before);
  }
  if (stage_ == Stage::kNodeBefore) {
    if (!round_has_finished()) return false;
    start_schedule();
    begin();
  }
  if (stage_ == Stage::kSchedule) {
    if (!runner_ || !runner_->finished()) return false;
    if (plan_.after.steps.empty()) return true;
    start_round(Stage::kNodeAfter, plan_.after);
  }
  return round_has_finished();
}

}  // namespace teletensor::collective
