// Autodiff finds gradients in reverse mode, to first order.
//
//   Tensor w = randn({3}, device).require_grad();
//   Tensor slope = sum(w * w).backward()[w];
//
// Gradients are returned, not stored in the tensors, so there is nothing to zero, and threads can
// share weights.
#pragma once

#include <unordered_map>

#include "teletensor/tensor.h"

namespace teletensor {

namespace detail {
struct Node;
}

namespace autodiff {

// The gradient of each leaf that a result depends on, on that leaf's device. If some of them come
// from other replicas too (see teletensor/distributed.h), the first use waits for those, and is for
// one thread only.
class TELETENSOR_API Gradients {
 public:
  bool contains(const Tensor& leaf) const;
  // Throws if there is none.
  const Tensor& operator[](const Tensor& leaf) const;
  // Replaces or adds one, as for clipping.
  void set(const Tensor& leaf, Tensor gradient);
  // Adds another pass's gradients to these.
  Gradients& operator+=(const Gradients& other);

 private:
  friend struct detail::Internals;

  using ByLeaf = std::unordered_map<std::shared_ptr<detail::Node>, Tensor>;

  const ByLeaf& by_leaf() const { return later_ ? later_() : by_leaf_; }
  ByLeaf& own_by_leaf();

  ByLeaf by_leaf_;
  std::function<const ByLeaf&()> later_;  // In place of `by_leaf_`, while it is set.
};

struct BackwardOptions {
  // The gradient of the result itself. A result with one element needs none.
  Tensor seed;
  // Otherwise the pass frees what the graph has saved, and can't be repeated.
  bool keep_graph = false;
};

TELETENSOR_API Gradients backward(const Tensor& result, const BackwardOptions& options = {});

// While it lasts, this thread's ops record nothing.
class TELETENSOR_API NoGrad {
 public:
  NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  bool outer_;
};

}  // namespace autodiff
}  // namespace teletensor
