#include "server/cli/status_views.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <iostream>
#include <thread>

#include "server/cli/operator_commands.h"
#include "shared/base/table.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

std::string joined(const json& names) {
  return fmt::format("{}", fmt::join(names.get<std::vector<std::string>>(), ", "));
}

// Empty while all is well.
std::string gpu_trouble(const json& status) {
  const json trouble = status.value("gpu_trouble", json());
  if (trouble.is_null()) return "";
  return concat("new sessions can't reach the GPUs: ", trouble.get<std::string>(), "\n");
}

std::string headline(const json& status) {
  if (!status["running"])
    return concat("no server is running on ", status["state"].get<std::string>(),
                  "; start one with `teletensor serve`\n");
  return concat("teletensor ", status["version"].get<std::string>(),
                status["draining"] ? " is draining " : " is serving ", joined(status["devices"]),
                " on ", status["listen"].get<std::string>(), " (process ", status["pid"].get<int>(),
                ")\n", gpu_trouble(status));
}

std::string describe_deadline(std::int64_t time) {
  if (time == 0) return "never";
  return has_passed(time)
             ? "expired"
             : "in " + format_duration(std::chrono::seconds(time - seconds_since_1970()));
}

Table users_table(const json& status) {
  Table rows = {{"USER", "LINKS", "DEVICES", "MEMORY", "HOST MEMORY", "CACHE", "THREADS",
                 "SESSIONS", "LINGER", "IDLE", "STORE", "PARK", "EXPIRES"}};
  for (const json& user : status["users"]) {
    auto& row = rows.emplace_back(
        std::vector<std::string>{user["name"], user["links"].dump(),
                                 user["devices"].empty() ? "all" : joined(user["devices"])});
    for (const LimitField& field : kLimitFields)
      row.push_back(field.format(user[field.stored_key]));
    row.push_back(describe_deadline(user["expires_at"]));
  }
  return rows;
}

std::string age_of(const json& session) {
  return format_duration(std::chrono::seconds(session["seconds"].get<std::int64_t>()));
}
std::string state_of(const json& session) {
  if (session.value("detached", false)) return "detached";
  return session["connected"] ? "connected" : "disconnected";
}

Table sessions_table(const json& status) {
  Table rows = {{"SESSION", "USER", "AGE", "MEMORY", "OPS", "STATE", "FROM"}};
  for (const json& session : status["sessions"]) {
    rows.push_back({session["id"], session["user"], age_of(session),
                    format_bytes(session["memory_bytes"]), session["ops"].dump(), state_of(session),
                    session["peer"]});
  }
  return rows;
}

Table parked_table(const json& status) {
  Table rows = {{"PARKED", "USER", "AGE", "DISK", "FROM"}};
  for (const json& session : status.value("parked", json::array())) {
    rows.push_back({session["id"], session["user"], age_of(session),
                    format_bytes(session["disk_bytes"]), session["peer"]});
  }
  return rows;
}

Table loads_table(const json& status) {
  Table rows = status.value("loads", Table());
  rows.insert(rows.begin(), {"DEVICE", "UTILIZATION", "MEMORY", "MODEL"});
  return rows;
}

std::string top_frame(const json& now, const json& before, double seconds) {
  Table sessions = {
      {"SESSION", "USER", "STATE", "AGE", "MEMORY", "HOST MEMORY", "OPS/S", "IN/S", "OUT/S"}};
  std::map<std::pair<std::string, std::string>, std::uint64_t> by_device_and_user;
  for (const json& session : now["sessions"]) {
    const json& earlier = before["sessions"];
    const auto old = std::find_if(earlier.begin(), earlier.end(),
                                  [&](const json& other) { return other["id"] == session["id"]; });
    const auto rate = [&](const char* key) {
      return std::uint64_t(std::max(session[key].get<double>() -
                                        (old != earlier.end() ? (*old)[key].get<double>() : 0),
                                    0.0) /
                           seconds);
    };
    sessions.push_back({session["id"], session["user"], state_of(session), age_of(session),
                        format_bytes(session["memory_bytes"]),
                        format_bytes(session["host_memory_bytes"]), concat(rate("ops")),
                        format_bytes(rate("received_bytes")), format_bytes(rate("sent_bytes"))});
    for (const auto& [device, bytes] : session["memory_bytes_by_device"].items())
      by_device_and_user[{device, session["user"].get<std::string>()}] +=
          bytes.get<std::uint64_t>();
  }
  Table holders = {{"DEVICE", "USER", "MEMORY"}};
  for (const auto& [who, bytes] : by_device_and_user)
    holders.push_back({who.first, who.second, format_bytes(bytes)});
  return headline(now) + format_section(loads_table(now)) + format_section(holders) +
         (sessions.size() > 1 ? format_section(sessions) : "\nno sessions\n");
}

}  // namespace

bool print_status(const StateFolder& state, bool as_json) {
  const json status = status_of(state);
  std::cout << (as_json ? status.dump(2, ' ', false, json::error_handler_t::replace) + "\n"
                        : headline(status) + format_section(users_table(status)) +
                              format_section(sessions_table(status)) +
                              format_section(parked_table(status)));
  return status["running"] && gpu_trouble(status).empty();
}

bool run_top(const StateFolder& state) {
  // Workers report once a second, so a shorter time would often see no change.
  constexpr auto kInterval = 2s;
  const bool live = isatty(STDOUT_FILENO) != 0;
  const auto look = [&] { return status_of(state, /*with_loads=*/true); };
  json before = look();
  for (json now = before; now["running"]; before = std::exchange(now, look())) {
    const std::string frame =
        top_frame(now, before, std::chrono::duration<double>(kInterval).count());
    if (live) std::cout << "\x1b[H\x1b[2J" << frame << std::flush;
    std::this_thread::sleep_for(kInterval);
    if (live) continue;
    std::cout << top_frame(look(), now, std::chrono::duration<double>(kInterval).count());
    return true;
  }
  std::cout << headline(status_of(state));
  return false;
}

}  // namespace teletensor::server
