#include "client/cli/overview.h"

#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "client/connection/handshake.h"
#include "shared/base/table.h"

namespace teletensor::client {
namespace {

using nlohmann::json;

// Workers report once a second, so a shorter time would often see no change.
constexpr std::chrono::seconds kInterval(2);

std::string describe_devices(const net::Link& link, const Overview& overview) {
  Table rows = {{"DEVICE", "UTILIZATION", "MEMORY", "YOURS", "MODEL"}};
  for (const net::DeviceLoad& device : overview.devices) {
    rows.push_back({device.name, device.utilization_text(), device.memory_text(),
                    format_bytes(device.own_bytes), device.model});
  }
  return concat("on ", link.endpoint, " you have ",
                overview.quota_bytes == 0
                    ? "no quota"
                    : "a quota of " + format_bytes(overview.quota_bytes) + " a device",
                "\n", format_section(rows));
}

// With an earlier overview it gives rates in place of totals.
std::string describe_sessions(const Overview& now, const Overview* before) {
  const std::string unit = before != nullptr ? "/S" : "";
  Table rows = {{"SESSION", "STATE", "AGE", "MEMORY", "OPS" + unit, "UP" + unit, "DOWN" + unit}};
  for (const SessionSummary& session : now.sessions) {
    const auto figure = [&](std::uint64_t SessionSummary::* total) -> std::uint64_t {
      if (before == nullptr) return session.*total;
      const auto old = std::ranges::find(before->sessions, session.id, &SessionSummary::id);
      const std::uint64_t earlier = old != before->sessions.end() ? (*old).*total : 0;
      const std::chrono::duration<double> time = now.taken_at - before->taken_at;
      return std::uint64_t(double(std::max(session.*total, earlier) - earlier) / time.count());
    };
    rows.push_back({session.id, session.state, format_duration(session.age),
                    format_bytes(session.memory_bytes), concat(figure(&SessionSummary::ops)),
                    format_bytes(figure(&SessionSummary::received_bytes)),
                    format_bytes(figure(&SessionSummary::sent_bytes))});
  }
  return rows.size() > 1 ? format_section(rows) : "\nyou have no sessions\n";
}

json to_json(const net::Link& link, const Overview& overview) {
  const auto if_known = [](bool is_known, auto value) { return is_known ? json(value) : json(); };
  json all = {{"server", concat(link.endpoint)},
              {"quota_bytes", if_known(overview.quota_bytes > 0, overview.quota_bytes)},
              {"devices", json::array()},
              {"sessions", json::array()}};
  for (const net::DeviceLoad& device : overview.devices) {
    all["devices"].push_back(
        {{"name", device.name},
         {"model", device.model},
         {"utilization", if_known(device.utilization >= 0, device.utilization)},
         {"used_bytes", if_known(device.total_bytes > 0, device.used_bytes)},
         {"total_bytes", if_known(device.total_bytes > 0, device.total_bytes)},
         {"own_bytes", device.own_bytes}});
  }
  for (const SessionSummary& session : overview.sessions) {
    all["sessions"].push_back({{"id", session.id},
                               {"state", session.state},
                               {"seconds", session.age.count()},
                               {"memory_bytes", session.memory_bytes},
                               {"ops", session.ops},
                               {"sent_bytes", session.sent_bytes},
                               {"received_bytes", session.received_bytes}});
  }
  return all;
}

}  // namespace

void print_overview(const net::Link& link, bool as_json) {
  const Overview overview = overview_of(link);
  std::cout << (as_json
                    ? to_json(link, overview).dump(2, ' ', true, json::error_handler_t::replace) +
                          "\n"
                    : describe_devices(link, overview) + describe_sessions(overview, nullptr));
}

void watch_overview(const net::Link& link) {
  constexpr const char* kClear = "\x1b[H\x1b[2J";
  const bool is_live = isatty(STDOUT_FILENO) != 0;
  Overview before = overview_of(link);
  if (is_live) std::cout << kClear << describe_devices(link, before) << std::flush;
  do {
    std::this_thread::sleep_for(kInterval);
    std::string frame;
    try {
      Overview now = overview_of(link);
      frame = describe_devices(link, now) + describe_sessions(now, &before);
      before = std::move(now);
    } catch (const Error& error) {
      // A laptop's link comes and goes.
      if (!is_live || error.kind() != ErrorKind::kUnreachable) throw;
      frame = concat(error.what(), "\n");
    }
    std::cout << (is_live ? kClear : "") << frame << std::flush;
  } while (is_live);
}

}  // namespace teletensor::client
