#include "client/cpp/distributed/gradient_sync.h"

#include "client/cpp/ops/checks.h"

namespace teletensor::detail {
namespace {

using collective::Reduction;

bool all_set(const std::vector<bool>& flags) { return std::ranges::count(flags, false) == 0; }

std::size_t first_set(const std::vector<bool>& flags) {
  return std::ranges::find(flags, true) - flags.begin();
}

std::vector<bool> late_in(const Round& round) {
  std::vector<bool> late(round.owed.size());
  for (std::size_t i = 0; i < late.size(); ++i) late[i] = !round.announced[i] || round.owed[i] > 0;
  return late;
}

}  // namespace

GradientSync::GradientSync(std::shared_ptr<Team> team)
    : team_(std::move(team)),
      replicas_(team_->devices().size()),
      announced_(replicas_),
      latest_(replicas_) {}

std::shared_ptr<Round> GradientSync::announce(std::size_t replica,
                                              const std::vector<nn::ParameterId>& ids) {
  const Team::Lock lock = team_->lock();
  const Device& device = team_->devices()[replica];
  require(announced_[replica] < kMaxLead, "backward", device, " is ", kMaxLead,
          " passes ahead of another replica; run each pass for all of them in turn");
  conclude_locked(replica);
  if (announced_[replica] == open_.size()) {
    open_.push_back(std::make_shared<Round>(
        Round{std::vector<bool>(replicas_), std::vector<std::size_t>(replicas_)}));
    Round& added = *open_.back();
    added.unused.resize(replicas_);
    added.sent.late = [&added] { return late_in(added); };
  }
  Round& round = *(latest_[replica] = open_[announced_[replica]++]);
  if (std::ranges::min(announced_) > 0) {
    open_.pop_front();
    for (std::size_t& count : announced_) --count;
  }
  round.announced[replica] = true;
  for (const nn::ParameterId id : ids) {
    Gradient& gradient = round.gradients[id];
    gradient.users.resize(replicas_);
    gradient.parts.resize(replicas_);
    gradient.results.resize(replicas_);
    if (gradient.users[replica]) {
      fail(round,
           Error(ErrorKind::kValue, "two parameters on ", device, " are marked with the id ",
                 std::uint64_t(id), "; give each its own id, or each module its own prefix"));
      break;
    }
    gradient.users[replica] = true;
    ++gradient.missing;
    ++round.owed[replica];
  }
  advance(round);
  return latest_[replica];
}

std::map<nn::ParameterId, Tensor> GradientSync::from_others(std::size_t replica,
                                                            std::shared_ptr<Round> round) {
  Team::Lock lock = team_->lock_even_if_broken();
  if (!round) round = latest_[replica];
  std::map<nn::ParameterId, Tensor> gradients;
  if (!round) return gradients;
  round->sent.replica = replica;
  team_->resolve(lock, round->sent);
  for (auto& [id, result] : round->unused[replica]) {
    team_->resolve(lock, result);
    gradients[id] = result.value;
  }
  return gradients;
}

std::shared_ptr<Awaited> GradientSync::submit(std::size_t replica, nn::ParameterId id,
                                              const Tensor& part) {
  const Team::Lock lock = team_->lock();
  const std::shared_ptr<Round> round = latest_[replica];
  std::shared_ptr<Awaited> result = team_->new_result(replica);
  if (round && round->failure) {
    result->failure = round->failure;
    return result;
  }
  Gradient* const gradient =
      round && round->gradients.contains(id) ? &round->gradients.at(id) : nullptr;
  require(gradient != nullptr && gradient->users[replica] && !gradient->results[replica],
          "submit_gradient_sync", "the parameter ", std::uint64_t(id), " is not due from ",
          team_->devices()[replica],
          "; announce it with register_sync_parameters, and submit it once");
  result->late = [known = std::weak_ptr(round), count = replicas_] {
    const std::shared_ptr<Round> still = known.lock();
    return still ? late_in(*still) : std::vector<bool>(count);
  };
  gradient->parts[replica] = part.detach();
  gradient->results[replica] = result;
  --round->owed[replica];
  if (--gradient->missing == 0) round->complete.push_back(id);
  advance(*round);
  return result;
}

void GradientSync::conclude(std::size_t replica) {
  const Team::Lock lock = team_->lock_even_if_broken();
  conclude_locked(replica);
}

void GradientSync::conclude_locked(std::size_t replica) {
  Round* const round = latest_[replica].get();
  if (round == nullptr || round->owed[replica] == 0) return;
  fail(*round, Error(ErrorKind::kRuntime, "the backward pass on ", team_->devices()[replica],
                     " ended without ", round->owed[replica],
                     " of the gradients that it had announced, so no replica has this step's"));
}

void GradientSync::advance(Round& round) {
  if (round.failure || !all_set(round.announced)) return;
  try {
    const autodiff::NoGrad unrecorded;
    for (const nn::ParameterId id : std::exchange(round.complete, {})) add_to_bucket(round, id);
    if (std::ranges::max(round.owed) > 0) return;
    while (!round.buckets.empty()) send(round, round.buckets.begin()->first);
    round.sent.resolved = true;
    team_->notify();
  } catch (const Error& error) {
    fail(round, error);
  }
}

void GradientSync::add_to_bucket(Round& round, nn::ParameterId id) {
  // A replica may have announced it after the earlier ones had all submitted it.
  const auto found = round.gradients.find(id);
  if (found == round.gradients.end() || found->second.missing > 0 ||
      std::exchange(found->second.in_bucket, true))
    return;
  const Gradient& gradient = found->second;
  const Tensor& first = gradient.parts[first_set(gradient.users)];
  for (const Tensor& part : gradient.parts) {
    if (!part.defined() || (part.dtype() == first.dtype() && part.shape() == first.shape()))
      continue;
    throw Error(ErrorKind::kValue, "the replicas disagree on the parameter ", std::uint64_t(id),
                ": its gradient is ", describe(first), " on ", first.device(), ", but ",
                describe(part), " on ", part.device(),
                "; mark the same parameter with the same id");
  }
  const BucketKey key(first.dtype(), gradient.users);
  Bucket& bucket = round.buckets[key];
  bucket.ids.push_back(id);
  bucket.size_bytes += first.numel() * info(first.dtype()).size_bytes;
  if (bucket.size_bytes >= team_->config().bucket_bytes) send(round, key);
}

// Replicas that don't use the bucket's parameters add zeros.
void GradientSync::send(Round& round, const BucketKey& key) {
  const auto entry = round.buckets.extract(key);
  const auto& [dtype, users] = entry.key();
  const Bucket& bucket = entry.mapped();
  const Shape shape = {std::int64_t(bucket.size_bytes / info(dtype).size_bytes)};
  const Reduction asked = team_->config().gradients;
  const bool divides_later = asked == Reduction::kMean && !all_set(users);

  std::vector<SharedAllReduce::Part> parts;
  for (std::size_t replica = 0; replica < replicas_; ++replica) {
    const Device& device = team_->devices()[replica];
    Tensors flat;
    for (std::size_t i = 0; users[replica] && i < bucket.ids.size(); ++i)
      flat.push_back(round.gradients.at(bucket.ids[i]).parts[replica].reshape({-1}));
    parts.push_back({flat.empty()       ? zeros(shape, device, dtype)
                     : flat.size() == 1 ? flat.front()
                                        : concatenate(flat, 0),
                     allocate(device, dtype, shape), divides_later ? Reduction::kSum : asked});
    if (divides_later) parts.back().divisor = std::ranges::count(users, true);
  }
  const std::shared_ptr<SharedAllReduce> all_reduce = team_->new_all_reduce();
  for (std::size_t replica = 0; replica < replicas_; ++replica)
    team_->give(*all_reduce, replica, parts[replica]);

  std::int64_t offset = 0;
  for (const nn::ParameterId id : bucket.ids) {
    const Gradient gradient = std::move(round.gradients.extract(id).mapped());
    const Tensor& model = gradient.parts[first_set(users)];
    for (std::size_t replica = 0; replica < replicas_; ++replica) {
      Awaited& result = users[replica] ? *gradient.results[replica] : round.unused[replica][id];
      result.replica = replica;
      result.all_reduce = all_reduce;
      result.value =
          parts[replica].to[Slice(offset, offset + model.numel())].reshape(model.shape());
    }
    offset += model.numel();
  }
}

void GradientSync::fail(Round& round, const Error& why) {
  if (!round.failure) round.failure = round.sent.failure = why;
  for (const auto& [id, gradient] : std::exchange(round.gradients, {})) {
    for (const std::shared_ptr<Awaited>& result : gradient.results) {
      if (result) result->failure = round.failure;
    }
  }
  team_->notify();
}

}  // namespace teletensor::detail
