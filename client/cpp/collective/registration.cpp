#include "client/cpp/collective/registration.h"

#include "client/connection/handshake.h"
#include "client/connection/signals.h"
#include "client/cpp/collective/local_group.h"
#include "client/cpp/devices/remote.h"
#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;
using namespace collective;

namespace {

bool is_remote(const Device& device) { return device.kind() == DeviceKind::kRemote; }

Entry entry_of(const PeerState& peer) {
  const DeviceState& device = *Internals::state(peer.device);
  if (!is_remote(peer.device))
    return {.id = peer.id,
            .backend = device.name.substr(0, device.name.find(':')),
            .device = device.id};
  Entry entry = client::entry_for(*connection_of(device), peer.id, device.id);
  entry.backend = uses_libtorch(device) ? "remote (libtorch)" : "remote";
  const CollectiveConfig& config = peer.config;
  if (config.node_address && config.data_service_port) {
    const std::string host(strip_pasted(*config.node_address));
    const bool bare_ipv6 = std::ranges::count(host, ':') > 1 && !host.starts_with('[');
    const net::Endpoint address = naming("register_peer: node_address", [&] {
      return net::Endpoint::parse(bare_ipv6 ? "[" + host + "]" : host, *config.data_service_port);
    });
    require(address.port == *config.data_service_port, "register_peer",
            "node_address has a port other than data_service_port; give it only the host");
    entry.address = concat(address);
  }
  return entry;
}

std::shared_ptr<client::Group> remote_group(const DeviceState& device,
                                            std::shared_ptr<const Roster> roster, Rank rank) {
  return std::make_shared<client::RemoteGroup>(connection_of(device), std::move(roster), rank);
}

// The groups that this process's peers are in or wait for. A name is free again once any peer of
// its group has gone or failed.
class Registry {
 public:
  // Never destroyed, so that peers can be dropped during exit.
  static Registry& all() {
    static Registry& registry = *new Registry;
    return registry;
  }

  void add(const std::shared_ptr<PeerState>& peer) {
    const Entry entry = entry_of(*peer);
    Peers peers;  // Dropped after the lock.
    const std::scoped_lock lock(mutex_);
    tidy(peers);
    Registered& group = by_name_[peer->options.name];
    group.assembly.add(entry, peer->config);
    group.peers[peer->id] = peer;
    everyone_.push_back(peer);
    if (peer->config.num_nodes) return peer->go_to_rendezvous(entry);
    if (group.assembly.complete()) form(group, peer->options.timeout);
  }

  // Fails the peers of a group that has not formed in time.
  void give_up(PeerState& late) {
    Peers peers;
    const std::scoped_lock lock(mutex_);
    tidy(peers);
    const auto found = by_name_.find(late.options.name);
    if (late.has_joined() || found == by_name_.end()) return;
    const Error why(ErrorKind::kPeer, "the group '", printable(late.options.name),
                    "' did not form within ", format_duration(late.options.timeout), ": ",
                    found->second.assembly.describe(),
                    "; register every peer before the first call");
    for (const auto& [id, peer] : found->second.peers) peer.lock()->end(why);
  }

  using Peers = std::vector<std::shared_ptr<PeerState>>;

  Peers take_everyone() {
    Peers peers;
    const std::scoped_lock lock(mutex_);
    tidy(peers);
    by_name_.clear();
    everyone_.clear();
    return peers;
  }

 private:
  struct Registered {
    Assembly assembly;
    std::map<PeerId, std::weak_ptr<PeerState>> peers;
  };

  // Puts the live peers in `alive`, which keeps them so.
  void tidy(Peers& alive) {
    std::erase_if(everyone_, [&](const auto& known) {
      auto peer = known.lock();
      if (peer) alive.push_back(peer);
      return !peer;
    });
    for (auto next = by_name_.begin(); next != by_name_.end();) {
      auto& [assembly, peers] = next->second;
      bool formed = false;
      const std::size_t gone = std::erase_if(peers, [&, &assembly = assembly](const auto& known) {
        const auto peer = known.second.lock();
        formed |= peer && peer->has_joined();
        if (peer && !peer->failure()) return false;
        assembly.remove(known.first);
        return true;
      });
      next = peers.empty() || (formed && gone > 0) ? by_name_.erase(next) : std::next(next);
    }
  }

  static void form(const Registered& group, std::chrono::milliseconds timeout) {
    const auto roster = std::make_shared<const Roster>(
        Roster{client::new_group_key(), group.assembly.entries(), timeout});
    Peers peers;
    std::vector<DevicePointer> devices;
    devices.reserve(roster->size());
    for (const auto& [id, peer] : group.peers)
      devices.push_back(Internals::state(peers.emplace_back(peer.lock())->device));
    const bool remote = is_remote(peers.front()->device);
    const auto local =
        remote ? std::vector<std::shared_ptr<client::Group>>() : form_local_group(devices, roster);
    for (Rank rank = 0; rank < peers.size(); ++rank)
      peers[rank]->join(remote ? remote_group(*devices[rank], roster, rank) : local[rank]);
  }

  std::mutex mutex_;
  std::map<std::string, Registered> by_name_;
  std::vector<std::weak_ptr<PeerState>> everyone_;
};

kj::Promise<void> until_set(net::EventLoop& loop, const std::atomic<bool>& flag) {
  if (flag) return kj::READY_NOW;
  return loop.after(5 * client::kPollInterval).then([&] { return until_set(loop, flag); });
}

}  // namespace

PeerState::~PeerState() {
  ended_ = true;
  if (meeting_.joinable()) meeting_.join();
}

void PeerState::go_to_rendezvous(const Entry& entry) {
  meeting_ = std::thread([this, entry] {
    client::block_signals_in_this_thread();
    try {
      net::EventLoop loop;
      const Roster roster =
          client::meet(loop, options.name, entry, config, options.timeout, until_set(loop, ended_));
      const Rank rank = std::ranges::find(roster.entries, id, &Entry::id) - roster.entries.begin();
      join(remote_group(*Internals::state(device), std::make_shared<const Roster>(roster), rank));
    } catch (const std::exception&) {
      end(current_error());
    }
  });
}

void PeerState::join(std::shared_ptr<client::Group> formed) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) group_ = std::move(formed);
  changed_.notify_all();
}

std::shared_ptr<client::Group> PeerState::end(const Error& why) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = why;
  ended_ = true;
  changed_.notify_all();
  return group_;
}

std::shared_ptr<client::Group> PeerState::group() {
  std::unique_lock lock(mutex_);
  const auto settled = [this] { return group_ || failure_; };
  for (std::chrono::milliseconds waited{};
       !changed_.wait_for(lock, client::kPollInterval, settled);) {
    check_limits();
    waited += client::kPollInterval;
    // A rendezvous keeps the time itself.
    if (config.num_nodes || waited < options.timeout) continue;
    lock.unlock();
    Registry::all().give_up(*this);
    lock.lock();
  }
  if (failure_) throw Error(*failure_);
  std::shared_ptr<client::Group> joined = group_;
  lock.unlock();
  joined->wait_until_joined();
  return joined;
}

std::optional<Error> PeerState::failure() {
  std::unique_lock lock(mutex_);
  if (failure_ || !group_) return failure_;
  const std::shared_ptr<client::Group> own = group_;
  lock.unlock();
  return own->failure();
}

bool PeerState::has_joined() {
  const std::scoped_lock lock(mutex_);
  return group_ != nullptr;
}

void detail::require_collectives(std::string_view op, const Device& device) {
  if (is_available(device)) return;
  throw Error(ErrorKind::kUnsupported, op, ": collectives are unavailable on ", device,
              "; use Cpu, Cuda, Rocm, Wgpu, LibTorch or Remote devices");
}

std::vector<Peer> detail::register_new_group(std::string_view purpose,
                                             const std::vector<Device>& devices,
                                             CollectiveConfig config,
                                             std::chrono::milliseconds timeout) {
  config.num_nodes.reset();
  config.global_address.reset();
  config.node_address.reset();
  config.data_service_port.reset();
  return register_peers(devices, config,
                        {concat(purpose, " ", to_hex(client::new_group_key())), timeout});
}

namespace collective {

PeerId Peer::id() const { return state_->id; }
const Device& Peer::device() const { return state_->device; }

std::vector<PeerId> Peer::group() const {
  const std::shared_ptr<client::Group> formed = state_->group();
  std::vector<PeerId> ids(formed->size());
  std::ranges::transform(formed->roster().entries, ids.begin(), &Entry::id);
  return ids;
}

bool is_available(const Device& device) {
  return device.kind() != DeviceKind::kHost && device.kind() != DeviceKind::kCapture;
}

std::vector<CollectiveConfig> configs_for(const std::vector<Device>& devices,
                                          const CollectiveConfig& base) {
  const auto node_of = [](const Device& device) {
    return is_remote(device) ? connection_of(*Internals::state(device))->welcome().server_pin : "";
  };
  std::map<std::string, std::uint32_t> devices_by_node;
  for (const Device& device : devices) {
    require_collectives("configs_for", device);
    require(is_remote(device) == is_remote(devices.front()), "configs_for", devices.front(),
            " and ", device, " can't be in one group; ", kMixingRule);
    ++devices_by_node[node_of(device)];
  }
  std::vector<CollectiveConfig> configs;
  for (const Device& device : devices) {
    CollectiveConfig& config =
        configs.emplace_back(base.with_num_devices(devices_by_node[node_of(device)]));
    if (!is_remote(device)) continue;
    const auto address =
        net::Endpoint::parse(connection_of(*Internals::state(device))->welcome().peer_address);
    config =
        config.with_num_nodes(devices_by_node.size())
            .with_global_address(connection_of(*Internals::state(devices.front()))->link().reveal())
            .with_node_address(address.host)
            .with_data_service_port(address.port);
  }
  return configs;
}

Peer register_peer(PeerId id, const Device& device, const CollectiveConfig& config,
                   const GroupOptions& options) {
  require_collectives("register_peer", device);
  config.validate();
  if (config.global_address) {
    if (!is_remote(device)) {
      throw Error(ErrorKind::kUnsupported,
                  "register_peer: only Remote devices join a group of several nodes, not ", device,
                  "; leave the config's four global fields unset");
    }
    naming("register_peer: global_address",
           [&] { return net::Link::parse(*config.global_address); });
  }
  require(options.timeout.count() > 0 && options.timeout <= kLongestTimeout, "register_peer",
          "the timeout must be more than 0 and at most a week");
  auto state = std::make_shared<PeerState>(id, device, config, options);
  Registry::all().add(state);
  return Peer(std::move(state));
}

std::vector<Peer> register_peers(const std::vector<Device>& devices, const CollectiveConfig& base,
                                 const GroupOptions& options) {
  const std::vector<CollectiveConfig> configs = configs_for(devices, base);
  std::vector<Peer> peers;
  peers.reserve(devices.size());
  for (std::uint32_t i = 0; i < devices.size(); ++i)
    peers.push_back(register_peer(PeerId{i}, devices[i], configs[i], options));
  for (const Peer& peer : peers) peer.group();
  return peers;
}

void finish(const Peer& peer) {
  const Error finished(ErrorKind::kValue, "peer ", peer.id(), " has finished; register it again");
  if (const std::shared_ptr<client::Group> group = peer.state()->end(finished)) group->leave();
}

void reset() {
  for (const auto& peer : Registry::all().take_everyone()) {
    const Error dropped(ErrorKind::kPeer, "peer ", peer->id,
                        " was dropped by reset; register it again");
    if (const std::shared_ptr<client::Group> group = peer->end(dropped))
      group->abort("was dropped by reset");
  }
}

}  // namespace collective
}  // namespace teletensor
