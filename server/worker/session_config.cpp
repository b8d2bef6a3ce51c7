#include "server/worker/session_config.h"

#include <sched.h>

#include <algorithm>

#include "shared/backends/plugin.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {
namespace {

// Idle GPUs differ by less than this.
constexpr std::uint64_t kLoadStepBytes = std::uint64_t{64} << 20;

// A GPU's load counts other programs too, where the driver tells.
std::uint64_t load_of(const DeviceName& device, std::uint64_t sessions_bytes) {
  if (device.kind == "cpu") return sessions_bytes;
  Plugin& plugin = load_plugin(device.kind);
  const std::uint64_t total_bytes = plugin.describe_device(device.index).memory_bytes;
  const std::uint64_t free_bytes = plugin.free_memory_bytes(device.index).value_or(total_bytes);
  return std::max(sessions_bytes, total_bytes - std::min(free_bytes, total_bytes));
}

std::vector<SessionDevice> order_devices(wire::SessionStart::Reader start,
                                         const std::vector<DeviceName>& all) {
  std::vector<SessionDevice> devices;
  std::vector<std::uint64_t> loads(all.size());
  for (const std::uint32_t position : start.getDevices()) {
    if (!start.getKeepOrder())
      loads.at(position) =
          load_of(all.at(position), start.getLoads()[devices.size()]) / kLoadStepBytes;
    devices.push_back({all.at(position), position});
  }
  std::ranges::stable_sort(devices, {},
                           [&](const SessionDevice& device) { return loads[device.position]; });
  return devices;
}

Limits read_limits(capnp::List<std::uint64_t>::Reader amounts) {
  Limits limits;
  for (unsigned i = 0; i < amounts.size(); ++i) limits.*kLimitFields.at(i).member = amounts[i];
  return limits;
}

}  // namespace

SessionConfig::SessionConfig(wire::SessionStart::Reader start, const std::vector<DeviceName>& all,
                             Ledger ledger, std::chrono::seconds after)
    : secret_hash(net::as_view(start.getSecretHash())),
      peer_address(start.getPeerAddress()),
      peer_name(start.getPeerName()),
      devices(order_devices(start, all)),
      limits(read_limits(start.getLimits())),
      quota(std::move(ledger), start.getLedgerRow(), devices, limits.memory_bytes.value_or(0)),
      first_core(start.getFirstCore()),
      park_after(after) {}

std::vector<DeviceName> SessionConfig::device_names() const {
  std::vector<DeviceName> names(devices.size());
  std::ranges::transform(devices, names.begin(), &SessionDevice::name);
  return names;
}

void SessionConfig::keep_to_cores() const {
  const std::uint64_t threads = limits.threads.value_or(0);
  cpu_set_t cores;
  if (threads == 0 || sched_getaffinity(0, sizeof cores, &cores) != 0) return;
  const unsigned count = CPU_COUNT(&cores);
  // How far each is from the user's first, counting round.
  unsigned place = count - (first_core % count);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && place++ % count >= threads) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof cores, &cores);
}

void write_devices(capnp::List<wire::Device>::Builder out, const std::vector<DeviceName>& devices) {
  for (unsigned i = 0; i < out.size(); ++i) {
    out[i].setKind(devices[i].kind);
    out[i].setIndex(devices[i].index);
  }
}

}  // namespace teletensor::server
