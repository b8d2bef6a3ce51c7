// A leaf can be marked as distributed. A backward pass then announces it to the other replicas,
// submits its gradient, and gets the reduced one back.
#pragma once

#include "client/cpp/autodiff/record.h"

namespace teletensor::detail {

struct Awaited;
class GradientSync;
struct Round;

// A device's place among the replicas of a communication server.
struct Replica {
  std::shared_ptr<GradientSync> sync;
  std::size_t index = 0;
};

// The marked leaves of one backward pass.
class MarkedLeaves {
 public:
  // For their devices, and for the result's if that is a replica.
  void announce(const Device& result_device, const std::vector<std::shared_ptr<Node>>& leaves);
  bool empty() const { return rounds_.empty(); }

  // Says whether the leaf is one of them.
  bool submit(const std::shared_ptr<Node>& leaf, const Tensor& gradient);
  // For a pass that has failed.
  void give_up();
  // Waits for the other replicas, and moves the reduced gradients over. They include those of the
  // marked leaves that only the others have used, so that all copies of a parameter stay equal.
  void collect(Internals::ByLeaf& gradients);

 private:
  struct Leaf {
    Replica replica;
    std::uint64_t parameter = 0;
    std::shared_ptr<Awaited> result;
  };

  std::unordered_map<std::shared_ptr<Node>, Leaf> by_leaf_;
  std::vector<std::pair<Replica, std::shared_ptr<Round>>> rounds_;
};

}  // namespace teletensor::detail
