// This plans what a backend's own collective does for one peer's call: the part within the node,
// before and after the schedule does the part between nodes. Like a schedule, it is a pure
// function.
#pragma once

#include <functional>

#include "shared/collective/runner.h"

namespace teletensor::collective {

struct NodePlan {
  NodeRound before;
  Operands between;  // What the schedule takes.
  NodeRound after;
};

// `scratch` gives device memory that lasts as long as the call.
NodePlan plan_node(const Declaration& call, const Nodes& nodes, Rank self, const Operands& operands,
                   const std::function<Region(std::uint64_t size_bytes)>& scratch);

}  // namespace teletensor::collective
