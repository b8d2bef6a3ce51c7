// The backward pass, and the methods of Tensor that belong to autodiff.

#include <map>

#include "client/cpp/autodiff/record.h"
#include "client/cpp/distributed/interleaving.h"
#include "client/cpp/distributed/marks.h"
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
  for (const SavedTensor& input : rule->inputs) saved.inputs.push_back(input.recall(node.op));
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

// One backward pass. It runs the newest node whose gradient is complete, so a leaf's is known as
// early as it can be. It may have to stop at a node that needs another replica's pass.
class Pass final : public InterleavedPass {
 public:
  Pass(const Tensor& result, const autodiff::BackwardOptions& options)
      : keep_graph_(options.keep_graph) {
    const std::shared_ptr<Node>& root = state_of(result).node;
    const Tensor seed = seed_for(result, options.seed);
    if (options.seed.defined()) ++owners_[state_of(options.seed).storage.get()];
    distributed_.announce(result.device(), count_uses(root));
    step([&] { give(root, seed); });
  }

  bool is_over() const override { return due_.empty(); }
  bool is_local() const { return distributed_.empty(); }

  bool advance() override {
    bool advanced = false;
    for (auto next = due_.begin(); next != due_.end();) {
      const std::shared_ptr<Prerequisite>& prerequisite = next->second->prerequisite;
      if (prerequisite && !prerequisite->is_met()) {
        ++next;
        continue;
      }
      step([&] { run(due_.extract(next).mapped()); });
      advanced = true;
      next = due_.begin();
    }
    return advanced;
  }

  bool wait() override {
    Prerequisite& prerequisite = *due_.begin()->second->prerequisite;
    if (prerequisite.is_up_to_this_thread()) return false;
    step([&] { prerequisite.wait(); });
    return true;
  }

  void check() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  Internals::ByLeaf& gradients() {
    check();
    if (!is_over()) {
      throw Error(ErrorKind::kValue,
                  "backward: this pass goes through an all_reduce, and waits for the other "
                  "replicas; call backward for each of them before using any gradients");
    }
    distributed_.collect(found_);
    return found_;
  }

 private:
  struct Partial {
    std::size_t missing = 0;
    Tensor gradient;
  };

  // A failure ends the pass, and is kept for its own caller.
  template <class Action>
  void step(const Action& action) {
    try {
      action();
    } catch (...) {
      failure_ = std::current_exception();
      due_.clear();
      distributed_.give_up();
    }
  }

  // Returns the leaves.
  std::vector<std::shared_ptr<Node>> count_uses(const std::shared_ptr<Node>& root) {
    std::vector<std::shared_ptr<Node>> leaves;
    for (std::vector<const std::shared_ptr<Node>*> uses = {&root}; !uses.empty();) {
      const std::shared_ptr<Node>& node = *uses.back();
      uses.pop_back();
      if (partials_[node.get()].missing++ > 0) continue;
      if (node->is_leaf()) leaves.push_back(node);
      for (const std::shared_ptr<Node>& source : node->sources) {
        if (source) uses.push_back(&source);
      }
    }
    return leaves;
  }

  void give(const std::shared_ptr<Node>& node, const Tensor& gradient) {
    Partial& partial = partials_.at(node.get());
    accumulate(partial.gradient, gradient);
    if (--partial.missing > 0) return;
    if (!node->is_leaf()) {
      due_.emplace(node->sequence, node);
      return;
    }
    const Tensor entire = std::exchange(partial.gradient, {});
    if (!distributed_.submit(node, entire)) found_[node] = unshared(entire, owners_);
  }

  void run(const std::shared_ptr<Node>& node) {
    const Tensors gradients = differentiate(
        *node, std::move(partials_.extract(node.get()).mapped().gradient), keep_graph_);
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (node->sources[i]) give(node->sources[i], gradients[i]);
    }
  }

  bool keep_graph_;
  std::unordered_map<const Node*, Partial> partials_;
  std::map<std::uint64_t, std::shared_ptr<Node>, std::greater<>> due_;
  std::unordered_map<const Storage*, int> owners_;
  MarkedLeaves distributed_;
  Internals::ByLeaf found_;
  std::exception_ptr failure_;
};

}  // namespace

namespace autodiff {

Gradients backward(const Tensor& result, const BackwardOptions& options) {
  if (!result.requires_grad()) {
    throw Error(
        ErrorKind::kValue, "backward: ", describe(result),
        " depends on no tensor that requires a gradient; call require_grad on one, outside NoGrad");
  }
  const NoGrad unrecorded;
  const auto pass = std::make_shared<Pass>(result, options);
  interleave_with_unfinished(pass);
  pass->check();
  if (pass->is_over() && pass->is_local())
    return Internals::make(std::move(pass->gradients()), nullptr);
  return Internals::make({}, [pass]() -> const Internals::ByLeaf& { return pass->gradients(); });
}

Gradients::ByLeaf& Gradients::own_by_leaf() {
  if (later_) by_leaf_ = later_();
  later_ = nullptr;
  return by_leaf_;
}

bool Gradients::contains(const Tensor& leaf) const {
  return by_leaf().contains(state_of(leaf).node);
}

const Tensor& Gradients::operator[](const Tensor& leaf) const {
  const auto found = by_leaf().find(leaf_of(leaf));
  if (found != by_leaf().end()) return found->second;
  throw Error(ErrorKind::kValue, "the result does not depend on this ", describe(leaf),
              "; check with `contains`");
}

void Gradients::set(const Tensor& leaf, Tensor gradient) {
  if (gradient.shape() != leaf.shape()) {
    throw Error(ErrorKind::kValue, describe(gradient), " can't be the gradient of ",
                describe(leaf));
  }
  own_by_leaf()[leaf_of(leaf)] = std::move(gradient);
}

Gradients& Gradients::operator+=(const Gradients& other) {
  const NoGrad unrecorded;
  for (const auto& [leaf, gradient] : other.by_leaf()) accumulate(own_by_leaf()[leaf], gradient);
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
  return Internals::make(std::move(leaf));
}

bool Tensor::requires_grad() const { return state_of(*this).node != nullptr; }

Tensor Tensor::detach() const {
  return requires_grad() ? Internals::make(untracked(*this)) : *this;
}

const autodiff::Context& Tensor::context() const { return state_of(*this).context; }

Tensor Tensor::with_context(const autodiff::Context& context) const {
  TensorState state = context.is_enabled() ? state_of(*this) : untracked(*this);
  state.context = device().with_autodiff(context).context();
  return Internals::make(std::move(state));
}

autodiff::Gradients Tensor::backward() const { return autodiff::backward(*this); }

}  // namespace teletensor
