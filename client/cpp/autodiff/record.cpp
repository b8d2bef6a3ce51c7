#include "client/cpp/autodiff/record.h"

#include <utility>

#include "client/cpp/dispatch.h"
#include "teletensor/creation.h"

namespace teletensor {
namespace {

thread_local bool recording = true;

}  // namespace

autodiff::NoGrad::NoGrad() : outer_(std::exchange(recording, false)) {}
autodiff::NoGrad::~NoGrad() { recording = outer_; }

namespace detail {
namespace {

// A result is kept once making it again would take more ops than this. That bounds the extra time,
// and the depth of the recursion.
constexpr int kMaxRecomputedOps = 16;

std::atomic<std::uint64_t> next_sequence = 0;

std::uint64_t version_of(const TensorState& state) {
  return state.storage ? state.storage->version.load() : 0;
}

std::shared_ptr<const Recipe> recipe_for(const TensorState& result, const Tensors& inputs,
                                         Forward forward) {
  Recipe recipe{std::move(forward), {}, 1, version_of(result)};
  for (const Tensor& input : inputs) recipe.cost += recipe.inputs.emplace_back(input).cost();
  return recipe.cost > kMaxRecomputedOps ? nullptr : std::make_shared<Recipe>(std::move(recipe));
}

bool is_used(unsigned uses, std::size_t i, const Node& node) {
  if ((uses & ops::kInputs & (1U << std::min<std::size_t>(i, 3))) != 0) return true;
  return (uses & ops::kOther) != 0 && i < 2 && node.sources[1 - i] != nullptr;
}

}  // namespace

Tensor Saved::spread(const Tensor& input) const {
  const std::optional<Number>& number = state_of(input).number;
  return number ? full({}, *number, grad.device(), grad.dtype()) : input;
}

bool is_recorded(const Tensor& tensor) {
  return recording && tensor.defined() && state_of(tensor).node != nullptr;
}

Tensor record(std::string_view op, Cost cost, unsigned uses, const Tensors& inputs, Forward forward,
              Backward backward) {
  const bool follow = std::ranges::any_of(inputs, is_recorded);
  const autodiff::NoGrad unrecorded;
  Tensor value = forward(inputs);
  if (!follow || !kFloats.contains(value.dtype())) return value;

  TensorState result = untracked(value);
  if (result.context.recomputes({op, result.shape, result.dtype, cost == Cost::kCheap})) {
    result.recipe = recipe_for(result, inputs, std::move(forward));
  }
  auto node = std::make_shared<Node>();
  Node::Rule rule{std::move(backward)};
  node->op = op;
  for (const Tensor& input : inputs) {
    const auto& source =
        node->sources.emplace_back(input.defined() ? state_of(input).node : nullptr);
    rule.shapes.push_back(source ? std::optional(input.shape()) : std::nullopt);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i)
    rule.inputs.push_back(is_used(uses, i, *node) ? SavedTensor(inputs[i]) : SavedTensor());
  if ((uses & ops::kOutput) != 0) rule.output = SavedTensor(Internals::make(result));
  node->rule = std::make_shared<Node::Rule>(std::move(rule));
  result.node = std::move(node);
  return Internals::make(std::move(result));
}

Tensor follow(std::string_view op, const Tensor& input, const Tensor& output,
              std::function<Tensor(const Tensor&)> backward) {
  TensorState state = state_of(record(
      op, Cost::kCostly, ops::kNothing, {input}, [&](const Tensors&) { return output; },
      [backward = std::move(backward)](const Saved& s) { return Tensors{backward(s.grad)}; }));
  state.recipe = nullptr;
  return Internals::make(std::move(state));
}

std::shared_ptr<Source::Fetch> Source::next_fetch() {
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Fetch> fetch = wanted.lock();
  if (!fetch) {
    wanted = fetch = std::make_shared<Fetch>();
    fetch->run = run;
  }
  return fetch;
}

SavedTensor::SavedTensor(const Tensor& tensor) {
  if (!tensor.defined()) return;
  const TensorState& state = state_of(tensor);
  version_ = version_of(state);
  if (state.storage && state.storage->source && version_ == 0) {
    fetch_ = state.storage->source->next_fetch();
    TensorState view = untracked(tensor);
    view.storage = nullptr;
    kept_ = Internals::make(std::move(view));
  } else if (state.recipe && state.recipe->version == version_) {
    recipe_ = state.recipe;
  } else {
    kept_ = tensor.detach();
  }
}

int SavedTensor::cost() const { return recipe_ ? recipe_->cost : 0; }

Tensor SavedTensor::recall(std::string_view op) const {
  if (fetch_) {
    const std::scoped_lock lock(fetch_->mutex);
    if (!fetch_->storage) fetch_->storage = state_of(fetch_->run()).storage;
    TensorState view = state_of(kept_);
    view.storage = fetch_->storage;
    return Internals::make(std::move(view));
  }
  if (recipe_) {
    Tensors inputs;
    for (const SavedTensor& input : recipe_->inputs) inputs.push_back(input.recall(op));
    return recipe_->forward(inputs);
  }
  if (kept_.defined() && version_of(state_of(kept_)) != version_) {
    throw Error(ErrorKind::kRuntime, "backward: the gradient of ", op, " needs ", describe(kept_),
                " as it was, but it has been changed in place; change a clone, or change it after "
                "backward");
  }
  return kept_;
}

Node::Node() : sequence(next_sequence++) {}

// Each node owns its sources, so destroying a long chain the usual way would recurse down all of
// it.
Node::~Node() {
  thread_local std::vector<std::shared_ptr<Node>>* to_destroy = nullptr;
  if (to_destroy != nullptr) {
    std::ranges::move(sources, std::back_inserter(*to_destroy));
    return;
  }
  to_destroy = &sources;
  while (!sources.empty()) {
    const std::shared_ptr<Node> last = std::move(sources.back());
    sources.pop_back();
  }
  to_destroy = nullptr;
}

}  // namespace detail
}  // namespace teletensor
