// The backward pass, and the methods of Tensor that belong to autodiff.

#include <map>

#include "client/cpp/autodiff/record.h"
#include "teletensor/ops.h"

namespace teletensor {

using namespace detail;

namespace {

// Sums over the axes that broadcasting added or stretched.
Tensor unbroadcast(const Tensor& gradient, const Shape& shape) {
  if (gradient.shape() == shape) return gradient;
  const std::int64_t added = gradient.rank() - std::ssize(shape);
  Shape axes;
  for (std::int64_t axis = 0; axis < gradient.rank(); ++axis) {
    if (axis < added || shape[axis - added] != gradient.size(axis)) axes.push_back(axis);
  }
  return sum(gradient, axes).reshape(shape);
}

void accumulate(Tensor& total, const Tensor& part) {
  total = total.defined() ? total + part : part;
}

Tensor seed_for(const Tensor& result, const Tensor& seed) {
  if (!seed.defined()) {
    if (result.numel() == 1) return ones_like(result);
    throw Error(ErrorKind::kValue, "backward: ", describe(result),
                " is not one number; sum it, or pass a seed");
  }
  if (seed.shape() != result.shape() || seed.dtype() != result.dtype() ||
      seed.device() != result.device()) {
    throw Error(ErrorKind::kValue, "backward: the seed is ", describe(seed), " on ", seed.device(),
                ", but the result is ", describe(result), " on ", result.device());
  }
  return seed.detach();
}

// The gradients of a node's inputs, each in its own shape.
Tensors differentiate(Node& node, Tensor gradient, bool keep_graph) {
  std::shared_ptr<const Node::Rule> rule;
  {
    const std::scoped_lock lock(node.mutex);
    rule = keep_graph ? node.rule : std::exchange(node.rule, nullptr);
  }
  if (!rule) {
    throw Error(ErrorKind::kRuntime, "backward: an earlier pass has used up this graph, at ",
                node.op, "; pass keep_graph to that one, or detach what is carried between steps");
  }
  Saved saved{
      .grad = std::move(gradient), .output = rule->output.recall(node.op), .shapes = &rule->shapes};
  for (const Memo& input : rule->inputs) saved.inputs.push_back(input.recall(node.op));
  Tensors gradients = rule->backward(saved);
  gradients.resize(node.sources.size());
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (saved.wants(i)) gradients[i] = unbroadcast(gradients[i], saved.shape(i));
  }
  return gradients;
}

// Rules pass on views and share results, but each leaf's gradient is the user's to change.
Tensor unshared(const Tensor& gradient, std::unordered_map<const Storage*, int>& owners) {
  const Storage* const storage = state_of(gradient).storage.get();
  const bool dense = Layout(gradient.dtype(), gradient.shape(), gradient.strides()).dense();
  return dense && owners[storage]++ == 0 ? gradient : gradient.clone();
}

const std::shared_ptr<Node>& leaf_of(const Tensor& tensor) {
  const std::shared_ptr<Node>& node = state_of(tensor).node;
  if (node && node->is_leaf()) return node;
  throw Error(ErrorKind::kValue, describe(tensor),
              " is not a leaf, so it has no gradient; use the tensor that require_grad returned");
}

}  // namespace

namespace autodiff {

Gradients backward(const Tensor& result, const BackwardOptions& options) {
  if (!result.requires_grad()) {
    throw Error(
        ErrorKind::kValue, "backward: ", describe(result),
        " depends on no tensor that requires a gradient; call require_grad on one, outside NoGrad");
  }
  const NoGrad unrecorded;
  struct Pending {
    std::shared_ptr<Node> node;
    Tensor gradient;
  };
  // Newest first, so a node's gradient is complete when its turn comes.
  std::map<std::uint64_t, Pending, std::greater<>> pending;
  const std::shared_ptr<Node>& root = state_of(result).node;
  pending[root->sequence] = {root, seed_for(result, options.seed)};
  std::unordered_map<const Storage*, int> owners;
  if (options.seed.defined()) ++owners[state_of(options.seed).storage.get()];
  Gradients found;
  while (!pending.empty()) {
    auto [node, gradient] = std::move(pending.extract(pending.begin()).mapped());
    if (node->is_leaf()) {
      Inside::by_leaf(found)[node] = unshared(gradient, owners);
      continue;
    }
    const Tensors gradients = differentiate(*node, std::move(gradient), options.keep_graph);
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!node->sources[i]) continue;
      Pending& source = pending[node->sources[i]->sequence];
      source.node = node->sources[i];
      accumulate(source.gradient, gradients[i]);
    }
  }
  return found;
}

bool Gradients::contains(const Tensor& leaf) const {
  return by_leaf_.contains(state_of(leaf).node);
}

const Tensor& Gradients::operator[](const Tensor& leaf) const {
  const auto found = by_leaf_.find(leaf_of(leaf));
  if (found != by_leaf_.end()) return found->second;
  throw Error(ErrorKind::kValue, "the result does not depend on this ", describe(leaf),
              "; check with `contains`");
}

void Gradients::set(const Tensor& leaf, Tensor gradient) {
  if (gradient.shape() != leaf.shape()) {
    throw Error(ErrorKind::kValue, describe(gradient), " can't be the gradient of ",
                describe(leaf));
  }
  by_leaf_[leaf_of(leaf)] = std::move(gradient);
}

Gradients& Gradients::operator+=(const Gradients& other) {
  const NoGrad unrecorded;
  for (const auto& [leaf, gradient] : other.by_leaf_) accumulate(by_leaf_[leaf], gradient);
  return *this;
}

}  // namespace autodiff

Tensor Tensor::require_grad() const {
  if (!kFloats.contains(dtype())) {
    throw Error(ErrorKind::kType, "require_grad: ", describe(*this),
                " can't have a gradient; convert it to a float dtype");
  }
  TensorState leaf =
      untracked(context().is_enabled() ? *this : with_context(autodiff::Context::enabled()));
  leaf.node = std::make_shared<Node>();
  return Inside::make(std::move(leaf));
}

bool Tensor::requires_grad() const { return state_of(*this).node != nullptr; }

Tensor Tensor::detach() const { return requires_grad() ? Inside::make(untracked(*this)) : *this; }

const autodiff::Context& Tensor::context() const { return state_of(*this).context; }

Tensor Tensor::with_context(const autodiff::Context& context) const {
  TensorState state = context.is_enabled() ? state_of(*this) : untracked(*this);
  state.context = device().with_autodiff(context).context();
  return Inside::make(std::move(state));
}

autodiff::Gradients Tensor::backward() const { return autodiff::backward(*this); }

}  // namespace teletensor
