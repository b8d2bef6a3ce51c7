// Contexts and meshes, and the threads of their ranks.

#include "client/cpp/ops/checks.h"
#include "client/cpp/sharding/ranks.h"
#include "teletensor/sharding.h"

namespace teletensor::sharding {

using namespace detail;

namespace {

std::vector<collective::Peer> link(const std::vector<Device>& devices,
                                   const GroupSettings& settings) {
  require(!devices.empty(), "sharding", "it needs at least one device");
  return register_new_group("shards", devices, settings.collective, settings.timeout);
}

void run_ranks(const std::vector<Context>& contexts, const std::function<void(std::size_t)>& run) {
  std::mutex mutex;
  std::exception_ptr first;
  bool first_is_echo = false;
  // A rank that fails inside a call has told the others before it gets here.
  const auto fail = [&](std::size_t i, const std::string& why, bool is_echo) {
    {
      const std::scoped_lock lock(mutex);
      if (!first || (first_is_echo && !is_echo)) {
        first = std::current_exception();
        first_is_echo = is_echo;
      }
    }
    contexts[i].abandon(why);
  };
  const auto attempt = [&](std::size_t i, const auto& action) {
    try {
      action();
    } catch (const Error& error) {
      fail(i, error.what(), error.kind() == ErrorKind::kPeer);
    } catch (const std::exception& error) {
      fail(i, error.what(), false);
    } catch (...) {
      fail(i, "an exception", false);
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(contexts.size());
  for (std::size_t i = 0; i < contexts.size(); ++i) {
    // A failure on a server reaches only the thread whose op it was.
    const auto to_the_end = [&, i] {
      run(i);
      contexts[i].device().synchronize();
    };
    attempt(i, [&] { threads.emplace_back([&, i, to_the_end] { attempt(i, to_the_end); }); });
  }
  for (std::thread& thread : threads) thread.join();
  if (first) std::rethrow_exception(first);
}

}  // namespace

Context::Context(const collective::Peer& peer) : state_(std::make_shared<Ranks>(peer)) {}

std::int64_t Context::rank() const { return state_->rank(); }
std::int64_t Context::world() const { return state_->world(); }
const Device& Context::device() const { return state_->peer().device(); }
void Context::abandon(const std::string& why) const { state_->abandon(why); }

Mesh::Mesh(const collective::Peer& among_all, const collective::Peer& among_replicas,
           const collective::Peer& among_owners)
    : all(among_all), data(among_replicas), experts(among_owners) {
  Ranks::bind({all.state().get(), data.state().get(), experts.state().get()});
  all.state()->guarded([this] {
    require(data.device() == all.device() && experts.device() == all.device(), "Mesh",
            "its three peers must be on one device");
    require(all.world() == data.world() * experts.world(), "Mesh", data.world(), " data ranks and ",
            experts.world(), " expert ranks don't make ", all.world(), " in all");
  });
}

std::vector<Context> contexts_for(const std::vector<Device>& devices,
                                  const GroupSettings& settings) {
  const std::vector<collective::Peer> peers = link(devices, settings);
  return {peers.begin(), peers.end()};
}

std::vector<Mesh> meshes_for(const std::vector<Device>& devices, std::int64_t expert_ranks,
                             const GroupSettings& settings) {
  const auto count = std::ssize(devices);
  require(expert_ranks > 0 && count % expert_ranks == 0, "meshes_for", count,
          " devices don't divide among ", expert_ranks, " expert ranks");
  const std::vector<collective::Peer> all = link(devices, settings);
  std::vector<std::vector<Device>> replicas(expert_ranks);
  std::vector<std::vector<Device>> owners(count / expert_ranks);
  for (std::int64_t i = 0; i < count; ++i) {
    replicas[i % expert_ranks].push_back(devices[i]);
    owners[i / expert_ranks].push_back(devices[i]);
  }
  const auto link_each = [&](const std::vector<std::vector<Device>>& groups) {
    std::vector<std::vector<collective::Peer>> linked;
    linked.reserve(groups.size());
    for (const std::vector<Device>& group : groups) linked.push_back(link(group, settings));
    return linked;
  };
  const auto by_owner = link_each(replicas);
  const auto by_replica = link_each(owners);
  std::vector<Mesh> meshes;
  meshes.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t replica = i / expert_ranks;
    const std::int64_t owner = i % expert_ranks;
    meshes.emplace_back(all[i], by_owner[owner][replica], by_replica[replica][owner]);
  }
  return meshes;
}

void on_each_rank(const std::vector<Context>& contexts,
                  const std::function<void(const Context&)>& function) {
  run_ranks(contexts, [&](std::size_t i) { function(contexts[i]); });
}

void on_each_rank(const std::vector<Mesh>& meshes,
                  const std::function<void(const Mesh&)>& function) {
  std::vector<Context> contexts;
  contexts.reserve(meshes.size());
  for (const Mesh& mesh : meshes) contexts.push_back(mesh.all);
  run_ranks(contexts, [&](std::size_t i) { function(meshes[i]); });
}

}  // namespace teletensor::sharding
