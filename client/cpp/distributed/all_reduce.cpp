// The all-reduce that autodiff follows.

#include "client/cpp/distributed/gradient_sync.h"
#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;
using collective::Reduction;

namespace {

// A replica's part, as it is now, and memory for its result.
SharedAllReduce::Part part_of(const Tensor& tensor, Reduction reduction) {
  const Tensor plain = tensor.detach();
  return {plain.clone(), allocate(plain.device(), plain.dtype(), plain.shape()), reduction};
}

// One replica's side of the all-reduce of gradients. It takes two nodes: one gives this replica's
// gradient, and the next takes the result, once the others have given theirs.
class AllReduceBackward final : public Prerequisite {
 public:
  AllReduceBackward(std::shared_ptr<Team> team, std::size_t replica,
                    std::shared_ptr<SharedAllReduce> forward, Reduction reduction)
      : forward_(std::move(forward)), reduction_(reduction), result_{std::move(team), replica} {}

  void give(const Tensor& gradient) {
    SharedAllReduce::Part part = part_of(gradient, reduction_);
    Team& team = *result_.team;
    const Team::Lock lock = team.lock();
    if (!forward_->reverse) forward_->reverse = team.new_all_reduce();
    const std::shared_ptr<SharedAllReduce> all_reduce = forward_->reverse;
    require(!all_reduce->parts[result_.replica].giver, "backward",
            "this replica's last pass through an all_reduce still waits for the others");
    result_ = {.team = result_.team,
               .replica = result_.replica,
               .all_reduce = all_reduce,
               .value = part.to};
    team.give(*all_reduce, result_.replica, std::move(part));
    if (all_reduce->started) forward_->reverse = nullptr;  // A graph that is kept gets a new one.
  }

  Tensor take() {
    wait();
    return std::exchange(result_.value, {});
  }

  bool is_met() override {
    const Team::Lock lock = result_.team->lock_even_if_broken();
    return !result_.all_reduce || result_.all_reduce->started || result_.team->is_broken();
  }

  bool is_up_to_this_thread() override {
    const Team::Lock lock = result_.team->lock_even_if_broken();
    for (std::size_t i = 0; result_.all_reduce && i < forward_->parts.size(); ++i) {
      if (!result_.all_reduce->parts[i].giver &&
          forward_->parts[i].giver == std::this_thread::get_id())
        return true;
    }
    return false;
  }

  void wait() override {
    Team::Lock lock = result_.team->lock_even_if_broken();
    result_.team->resolve(lock, result_);
  }

 private:
  std::shared_ptr<SharedAllReduce> forward_;
  Reduction reduction_;
  Awaited result_;
};

Tensor followed(const Tensor& input, const Tensor& output,
                const std::shared_ptr<AllReduceBackward>& backward_step) {
  const Tensor taker = follow("all_reduce", input, output,
                              [backward_step](const Tensor&) { return backward_step->take(); });
  state_of(taker).node->prerequisite = backward_step;
  return follow("all_reduce", taker, output, [backward_step](const Tensor& gradient) {
    backward_step->give(gradient);
    return gradient;
  });
}

}  // namespace

distributed::CollectiveTensor distributed::all_reduce(const Tensor& tensor, Reduction reduction,
                                                      const std::vector<Device>& devices) {
  require_collectives("all_reduce", tensor.device());
  if (tensor.is_quantized() || !kFloats.contains(tensor.dtype())) {
    throw Error(ErrorKind::kType, "all_reduce: it takes float tensors, not ", describe(tensor),
                "; convert it, or use collective::all_reduce");
  }
  require(reduction <= Reduction::kMean, "all_reduce",
          "it takes Sum or Mean; collective::all_reduce has the other reductions");
  require(std::ranges::count(devices, tensor.device()) > 0, "all_reduce", "the tensor is on ",
          tensor.device(), ", which is not among the devices");
  const std::shared_ptr<Team> team = team_of(devices, tensor.device());
  const std::size_t replica = team->replica_on(tensor.device()).value_or(0);
  SharedAllReduce::Part part = part_of(tensor, reduction);

  const Team::Lock lock = team->lock();
  const std::shared_ptr<SharedAllReduce> all_reduce = team->next_all_reduce(replica);
  const std::shared_ptr<Awaited> result = team->new_result(replica);
  result->all_reduce = all_reduce;
  result->value =
      is_recorded(tensor)
          ? followed(tensor, part.to,
                     std::make_shared<AllReduceBackward>(team, replica, all_reduce, reduction))
          : part.to;
  team->give(*all_reduce, replica, std::move(part));
  return CollectiveTensor(result);
}

}  // namespace teletensor
