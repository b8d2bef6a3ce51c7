// Which devices are replicas of each other, and the calls that name only a device.

#include "client/cpp/distributed/gradient_sync.h"
#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

struct Servers {
  // Never destroyed: a tensor may outlive any static object.
  static Servers& all() {
    static Servers& servers = *new Servers;
    return servers;
  }

  std::shared_ptr<GradientSync> sync_on(const Device& device) const {
    for (const auto& sync : syncs) {
      if (sync->team()->replica_on(device)) return sync;
    }
    return nullptr;
  }

  std::shared_ptr<Team> team_of(const std::vector<Device>& devices) const {
    for (const auto& team : teams) {
      if (std::ranges::is_permutation(team->devices(), devices)) return team;
    }
    return nullptr;
  }

  std::vector<std::shared_ptr<Team>> teams_on(const Device& device) {
    std::vector<std::shared_ptr<Team>> found;
    const std::scoped_lock lock(mutex);
    std::ranges::copy_if(teams, std::back_inserter(found),
                         [&](const auto& team) { return team->replica_on(device).has_value(); });
    return found;
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<Team>> teams;
  std::vector<std::shared_ptr<GradientSync>> syncs;
};

}  // namespace

Replica detail::replica_on(std::string_view op, const Device& device) {
  require_collectives(op, device);
  const std::shared_ptr<GradientSync> sync = server_on(device);
  require(sync != nullptr, op, device,
          " has no communication server, so its marked gradients can't be reduced; call "
          "start_communication_server with all the replicas' devices, or unmark the parameters");
  return {sync, sync->team()->replica_on(device).value_or(0)};
}

std::shared_ptr<GradientSync> detail::server_on(const Device& device) {
  const std::scoped_lock lock(Servers::all().mutex);
  return Servers::all().sync_on(device);
}

std::shared_ptr<Team> detail::team_of(const std::vector<Device>& devices, const Device& caller) {
  Servers& servers = Servers::all();
  std::unique_lock lock(servers.mutex);
  if (auto known = servers.team_of(devices)) return known;
  const std::shared_ptr<GradientSync> sync = servers.sync_on(caller);
  // Linking holds no lock. Of threads that race here, all take the first team to be listed.
  lock.unlock();
  const auto linked = std::make_shared<Team>(
      devices, sync ? sync->team()->config() : distributed::DistributedConfig());
  lock.lock();
  if (auto known = servers.team_of(devices)) return known;
  return servers.teams.emplace_back(linked);
}

namespace distributed {

void start_communication_server(const std::vector<Device>& devices,
                                const DistributedConfig& config) {
  constexpr std::string_view kOp = "start_communication_server";
  if (devices.empty()) return;
  require(config.gradients <= collective::Reduction::kMean, kOp,
          "gradients are reduced by Sum or Mean, and no other way");
  for (const Device& device : devices) require_collectives(kOp, device);
  const auto team = std::make_shared<Team>(devices, config);
  Servers& servers = Servers::all();
  const std::scoped_lock lock(servers.mutex);
  for (const Device& device : devices) {
    require(!servers.sync_on(device), kOp, device,
            " already has one; call close_communication_server first");
  }
  servers.teams.push_back(team);
  servers.syncs.push_back(std::make_shared<GradientSync>(team));
}

void close_communication_server(const Device& device) {
  Servers& servers = Servers::all();
  for (const std::shared_ptr<Team>& team : servers.teams_on(device)) {
    team->close();
    const std::scoped_lock lock(servers.mutex);
    std::erase(servers.teams, team);
    std::erase_if(servers.syncs, [&](const auto& sync) { return sync->team() == team; });
  }
}

void register_sync_parameters(const Device& device,
                              const std::vector<DistributedParams>& parameters) {
  const auto [sync, index] = replica_on("register_sync_parameters", device);
  std::vector<nn::ParameterId> ids(parameters.size());
  std::ranges::transform(parameters, ids.begin(), &DistributedParams::param_id);
  sync->announce(index, ids);
}

CollectiveTensor submit_gradient_sync(const Tensor& gradient, const DistributedParams& parameter) {
  const auto [sync, index] = replica_on("submit_gradient_sync", gradient.device());
  require_floats("submit_gradient_sync", gradient);
  return CollectiveTensor(sync->submit(index, parameter.param_id, gradient));
}

std::map<nn::ParameterId, Tensor> gradients_from_others(const Device& device) {
  const auto [sync, index] = replica_on("gradients_from_others", device);
  return sync->from_others(index, nullptr);
}

void submit_sync_collective(const Device& device) {
  require_collectives("sync_collective", device);
  if (const std::shared_ptr<GradientSync> sync = server_on(device))
    sync->conclude(sync->team()->replica_on(device).value_or(0));
}

void sync_collective(const Device& device) {
  submit_sync_collective(device);
  for (const std::shared_ptr<Team>& team : Servers::all().teams_on(device))
    team->sync(team->replica_on(device).value_or(0));
}

bool CollectiveTensor::is_resolved() const {
  const Team::Lock lock = state_->team->lock_even_if_broken();
  return state_->resolved;
}

const Tensor& CollectiveTensor::tensor() const {
  require(is_resolved(), "CollectiveTensor", "it is unresolved; call sync_collective on ",
          state_->team->devices()[state_->replica], " once every replica has made its call");
  if (const std::optional<Error>& failure = state_->failure) throw Error(*failure);
  return state_->value;
}

}  // namespace distributed
}  // namespace teletensor
