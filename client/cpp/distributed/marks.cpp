#include "client/cpp/distributed/marks.h"

#include "client/cpp/distributed/gradient_sync.h"
#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

std::optional<Mark> mark_of(Node& node) {
  const std::scoped_lock lock(node.mutex);
  return node.mark;
}

// The leaves that have been given each mark, for a backward pass that has not reached them.
class Registry {
 public:
  struct Leaf {
    std::weak_ptr<Node> node;
    Shape shape;
  };

  // Never destroyed: a tensor may outlive any static object.
  static Registry& all() {
    static Registry& registry = *new Registry;
    return registry;
  }

  void add(std::uint64_t parameter, const Tensor& leaf) {
    const std::scoped_lock lock(mutex_);
    if (leaves_.size() > 2 * size_after_tidying_) {
      std::erase_if(leaves_, [](const auto& entry) { return entry.second.node.expired(); });
      size_after_tidying_ = leaves_.size();
    }
    const std::shared_ptr<Node>& node = state_of(leaf).node;
    leaves_[{parameter, node->sequence}] = {node, leaf.shape()};
  }

  std::vector<Leaf> find(std::uint64_t parameter) {
    const std::scoped_lock lock(mutex_);
    std::vector<Leaf> found;
    for (auto entry = leaves_.lower_bound({parameter, 0});
         entry != leaves_.end() && entry->first.first == parameter; ++entry)
      found.push_back(entry->second);
    return found;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, Leaf> leaves_;  // By mark, and then by node.
  std::size_t size_after_tidying_ = 0;
};

void give_to_marked(std::uint64_t parameter, const Tensor& gradient, Internals::ByLeaf& gradients) {
  for (const auto& [known, shape] : Registry::all().find(parameter)) {
    const std::shared_ptr<Node> node = known.lock();
    const std::optional<Mark> mark = node ? mark_of(*node) : std::nullopt;
    if (!mark || mark->parameter != parameter ||
        mark->device.lock() != Internals::state(gradient.device()))
      continue;
    require(shape == gradient.shape(), "backward", "the replicas disagree on the parameter ",
            parameter, ": it is ", Listed{shape}, " on ", gradient.device(),
            ", but another's gradient is ", Described{gradient},
            "; mark the same parameter with the same id");
    gradients[node] = gradient;
  }
}

void set_mark(const Tensor& leaf, std::optional<std::uint64_t> parameter) {
  if (parameter) Registry::all().add(*parameter, leaf);
  const TensorState& state = state_of(leaf);
  const std::scoped_lock lock(state.node->mutex);
  state.node->mark.reset();
  if (parameter) state.node->mark = Mark{*parameter, state.storage->device};
}

void require_autodiff(std::string_view op, const Tensor& tensor) {
  require(tensor.context().is_enabled(), op, Described{tensor},
          " has autodiff disabled; use the tensor that require_grad returned");
}

}  // namespace

void MarkedLeaves::announce(const Device& result_device,
                            const std::vector<std::shared_ptr<Node>>& leaves) {
  std::map<DevicePointer, std::vector<std::pair<std::shared_ptr<Node>, std::uint64_t>>> by_device;
  // A replica that uses none still has its pass, or the others would wait for it.
  if (server_on(result_device)) by_device.try_emplace(Internals::state(result_device));
  for (const std::shared_ptr<Node>& leaf : leaves) {
    const std::optional<Mark> mark = mark_of(*leaf);
    if (const DevicePointer device = mark ? mark->device.lock() : nullptr; mark && device)
      by_device[device].emplace_back(leaf, mark->parameter);
  }
  for (const auto& [state, marked] : by_device) {
    const Replica replica = replica_on("backward", Internals::make(state));
    std::vector<nn::ParameterId> ids;
    for (const auto& [leaf, parameter] : marked) {
      ids.emplace_back(nn::ParameterId(parameter));
      by_leaf_[leaf] = {replica, parameter};
    }
    rounds_.emplace_back(replica, replica.sync->announce(replica.index, ids));
  }
}

bool MarkedLeaves::submit(const std::shared_ptr<Node>& leaf, const Tensor& gradient) {
  const auto found = by_leaf_.find(leaf);
  if (found == by_leaf_.end()) return false;
  auto& [replica, parameter, result] = found->second;
  result = replica.sync->submit(replica.index, nn::ParameterId(parameter), gradient);
  return true;
}

void MarkedLeaves::give_up() {
  for (const auto& [node, leaf] : by_leaf_) leaf.replica.sync->conclude(leaf.replica.index);
}

void MarkedLeaves::collect(Internals::ByLeaf& gradients) {
  for (const auto& [node, leaf] : by_leaf_) {
    Team& team = *leaf.result->team;
    Team::Lock lock = team.lock_even_if_broken();
    team.resolve(lock, *leaf.result);
    gradients[node] = leaf.result->value;
  }
  by_leaf_.clear();
  for (const auto& [replica, round] : rounds_) {
    for (const auto& [id, gradient] : replica.sync->from_others(replica.index, round))
      give_to_marked(std::uint64_t(id), gradient, gradients);
  }
  rounds_.clear();
}

namespace distributed {

Tensor mark(const Tensor& tensor, nn::ParameterId param_id) {
  require_autodiff("mark", tensor);
  require_collectives("mark", tensor.device());
  require(tensor.requires_grad() && state_of(tensor).node->is_leaf(), "mark", Described{tensor},
          " is not a leaf, so it has no gradient; use the tensor that require_grad returned");
  set_mark(tensor, std::uint64_t(param_id));
  return tensor;
}

void mark(const nn::Module& module, const std::string& prefix) {
  for (const auto& [name, parameter, rows] : module.named_parameters(nn::Selection::kFloats)) {
    if (parameter.value().is_quantized()) continue;
    require(!parameter.slicing(), "mark", "'", printable(name),
            "' is a shard, whose gradient is summed over its ranks already");
    // One that is frozen now may be trained later.
    const bool frozen = !parameter.value().requires_grad();
    require_collectives("mark", parameter.value().device());
    parameter.set_trainable(true);
    mark(parameter.value(), nn::ParameterId(std::hash<std::string>()(prefix + name)));
    parameter.set_trainable(!frozen);
  }
}

void unmark(const Tensor& tensor) {
  if (tensor.requires_grad()) set_mark(tensor, std::nullopt);
}

std::optional<DistributedParams> params(const Tensor& tensor) {
  require_autodiff("params", tensor);
  const std::optional<Mark> found =
      tensor.requires_grad() ? mark_of(*state_of(tensor).node) : std::nullopt;
  return found ? std::optional(DistributedParams{nn::ParameterId(found->parameter)}) : std::nullopt;
}

}  // namespace distributed
}  // namespace teletensor
