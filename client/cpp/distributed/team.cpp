#include "client/cpp/distributed/team.h"

#include "client/cpp/ops/checks.h"

namespace teletensor::detail {
namespace {

std::vector<collective::Peer> link(const std::vector<Device>& devices,
                                   const distributed::DistributedConfig& config) {
  for (const Device& device : devices) {
    require(std::ranges::count(devices, device) == 1, "distributed", device,
            " is listed twice; each replica needs a device of its own");
  }
  return register_new_group("replicas", devices, config.collective, config.timeout);
}

}  // namespace

Team::Team(std::vector<Device> devices, const distributed::DistributedConfig& config)
    : devices_(std::move(devices)),
      config_(config),
      peers_(link(devices_, config)),
      called_(devices_.size()),
      unsynced_(devices_.size()) {}

std::optional<std::size_t> Team::replica_on(const Device& device) const {
  const auto found = std::ranges::find(devices_, device);
  return found != devices_.end() ? std::optional(found - devices_.begin()) : std::nullopt;
}

Team::Lock Team::lock() {
  Lock lock(mutex_);
  if (failure_) throw Error(*failure_);
  return lock;
}

void Team::fail(const Error& why) {
  if (!failure_) failure_ = why;
  open_.clear();
  changed_.notify_all();
}

void Team::close() {
  const Lock lock(mutex_);
  fail(Error(ErrorKind::kPeer, "the replicas' communication server has been closed"));
  peers_.clear();
}

std::shared_ptr<SharedAllReduce> Team::new_all_reduce() const {
  return std::make_shared<SharedAllReduce>(
      SharedAllReduce{std::vector<SharedAllReduce::Part>(devices_.size())});
}

std::shared_ptr<SharedAllReduce> Team::next_all_reduce(std::size_t replica) {
  require(called_[replica] < kMaxLead, "all_reduce", devices_[replica], " is ", kMaxLead,
          " calls ahead of another replica; make each call for all of them in turn");
  if (called_[replica] == open_.size()) open_.push_back(new_all_reduce());
  std::shared_ptr<SharedAllReduce> all_reduce = open_[called_[replica]++];
  if (std::ranges::min(called_) > 0) {
    open_.pop_front();
    for (std::size_t& count : called_) --count;
  }
  return all_reduce;
}

void Team::give(SharedAllReduce& all_reduce, std::size_t replica, SharedAllReduce::Part part) {
  part.giver = std::this_thread::get_id();
  all_reduce.parts[replica] = std::move(part);
  if (++all_reduce.given < devices_.size()) return;
  try {
    for (const collective::Peer& peer : peers_) {
      if (const std::optional<Error> failure = peer.state()->failure()) throw Error(*failure);
    }
    for (std::size_t i = 0; i < peers_.size(); ++i) {
      SharedAllReduce::Part& own = all_reduce.parts[i];
      const Tensor from =
          widened_for(own.divisor > 1 ? collective::Reduction::kMean : own.reduction,
                      std::exchange(own.from, {}));
      if (own.divisor > 1 || from.dtype() != own.to.dtype())
        own.reduced = allocate(from.device(), from.dtype(), from.shape());
      own.call = all_reduce_into(peers_[i], from,
                                 own.reduced.defined() ? own.reduced : std::exchange(own.to, {}),
                                 own.reduction);
    }
  } catch (const Error& error) {
    // Some may have started, and must not be left waiting for the rest.
    for (const collective::Peer& peer : peers_) {
      if (const auto group = peer.state()->end(error))
        group->abort(concat("gave up: ", error.what()));
    }
    fail(Error(ErrorKind::kPeer, error.what(), " (close_communication_server, and start again)"));
    throw;
  }
  all_reduce.started = true;
  changed_.notify_all();
}

std::vector<bool> Team::missing_from(const SharedAllReduce& all_reduce) {
  std::vector<bool> missing;
  missing.reserve(all_reduce.parts.size());
  for (const SharedAllReduce::Part& part : all_reduce.parts) missing.push_back(!part.giver);
  return missing;
}

std::shared_ptr<Awaited> Team::new_result(std::size_t replica) {
  auto result = std::make_shared<Awaited>(Awaited{shared_from_this(), replica});
  auto& unsynced = unsynced_[replica];
  // For a program that never calls sync_collective, since its Gradients resolve themselves.
  if (unsynced.size() == unsynced.capacity())
    std::erase_if(unsynced, [](const auto& known) { return known.expired(); });
  unsynced.push_back(result);
  return result;
}

void Team::wait_for(Lock& lock, const Awaited& result) {
  const auto due = [&] {
    return result.resolved || result.failure || (result.all_reduce && result.all_reduce->started);
  };
  for (std::chrono::milliseconds waited{};
       !changed_.wait_for(lock, client::kPollInterval, [&] { return due() || failure_; });) {
    check_limits();
    waited += client::kPollInterval;
    if (waited < config_.timeout) continue;
    std::vector<std::string> names;
    const std::vector<bool> late =
        result.all_reduce ? missing_from(*result.all_reduce) : result.late();
    for (std::size_t i = 0; i < late.size(); ++i) {
      if (late[i]) names.push_back(devices_[i].name());
    }
    fail(Error(
        ErrorKind::kPeer, "the replica on ", devices_[result.replica], " has waited ",
        format_duration(config_.timeout), " for ", collective::enumerate(names),
        "; a thread that drives several replicas must make each all_reduce or backward pass "
        "for all of them before it uses a result (close_communication_server, and start again)"));
  }
  if (!due() && failure_) throw Error(*failure_);
}

void Team::resolve(Lock& lock, Awaited& result) {
  wait_for(lock, result);
  if (!result.resolved && !result.failure) {
    SharedAllReduce::Part& own = result.all_reduce->parts[result.replica];
    result.failure = own.call->wait().failure;
    if (!result.failure && own.reduced.defined()) {
      own.to.copy_from((own.reduced / own.divisor).astype(own.to.dtype()));
      own.to = own.reduced = {};
    }
  }
  result.resolved = true;
  result.all_reduce = nullptr;
  result.late = nullptr;
  if (result.failure) throw Error(*result.failure);
}

void Team::sync(std::size_t replica) {
  std::vector<std::shared_ptr<Awaited>> results;
  Lock lock(mutex_);
  for (const auto& known : unsynced_[replica]) {
    if (auto result = known.lock(); result && !result->resolved)
      results.push_back(std::move(result));
  }
  std::optional<Error> first;
  for (const std::shared_ptr<Awaited>& result : results) {
    try {
      resolve(lock, *result);
    } catch (const Error& error) {
      if (!result->resolved) throw;
      if (!first) first = error;
    }
  }
  if (first) throw Error(*first);
}

}  // namespace teletensor::detail
