#include "client/cli/link_commands.h"

#include <iomanip>
#include <iostream>

#include "client/cli/link_speed.h"
#include "client/connection/handshake.h"
#include "client/connection/saved_servers.h"
#include "shared/base/findings.h"

namespace teletensor::client {
namespace {

using namespace std::chrono_literals;

// In the order of Stage, and then what follows the last.
constexpr std::array kSteps = {"name", "port", "TLS", "versions", "token"};

std::unique_ptr<Connection> connect_in_steps(const net::Link& link) {
  std::size_t next = 0;
  const auto progress = [&](Stage stage, const std::string& finding) {
    print_finding(Finding::kOk, kSteps.at(std::size_t(stage)), finding);
    next = std::size_t(stage) + 1;
  };
  try {
    auto connection = std::make_unique<Connection>(
        link,
        ConnectionOptions{.native_backend = true, .progress = progress, .silence_limit = 10s});
    std::string devices;
    for (const DeviceName& device : connection->devices())
      devices += concat(devices.empty() ? "" : ", ", printable(device.kind), ":", device.index);
    print_finding(Finding::kOk, kSteps.back(),
                  concat("it gives you ", devices, ", and keeps a silent session for ",
                         format_duration(connection->welcome().linger)));
    return connection;
  } catch (const Error& error) {
    print_finding(Finding::kFailed, kSteps.at(next), error.what());
    return nullptr;
  }
}

std::string in_milliseconds(Seconds time) {
  const double count = 1000 * time.count();
  return count < 100 ? concat(std::setprecision(3), count, " ms")
                     : concat(std::llround(count), " ms");
}

std::string in_megabits(double bytes_per_second) {
  const double count = bytes_per_second * 8e-6;
  return count < 100 ? concat(std::setprecision(3), count) : concat(std::llround(count));
}

std::string latency_advice(Seconds trip) {
  return trip > 20ms ? "; read results back every few steps, rather than in each" : "";
}

// Of 14 GB.
std::chrono::seconds first_upload_time(const Bandwidth& bandwidth) {
  return std::chrono::seconds(std::llround(std::ceil(14e9 / bandwidth.up_bytes_per_second)));
}

std::string describe_latency(Stream& stream) {
  const std::vector<Seconds> trips = time_round_trips(stream, 0s);
  const Seconds median = trips[trips.size() / 2];
  return concat(in_milliseconds(median), " for each readback", latency_advice(median));
}

std::string describe_bandwidth(Stream& stream) {
  const Bandwidth found = measure_bandwidth(stream, 500ms, std::size_t{128} << 20);
  return concat(
      in_megabits(found.up_bytes_per_second), " Mbit/s up and ",
      in_megabits(found.down_bytes_per_second), " down",
      first_upload_time(found) > 10min
          ? concat("; a 7B model would take ", format_duration(first_upload_time(found)),
                   " to send once, unless the operator runs `teletensor cache add` on a copy there")
          : "");
}

}  // namespace

bool check_link(std::optional<std::string_view> server) {
  std::unique_ptr<Connection> connection;
  try {
    connection = connect_in_steps(find_link(server));
  } catch (const Error& error) {
    print_finding(Finding::kFailed, "link", error.what());
  }
  return connection && passes("latency", [&] { return describe_latency(connection->stream()); }) &&
         passes("bandwidth", [&] { return describe_bandwidth(connection->stream()); });
}

void bench_link(const net::Link& link) {
  const auto row = [](std::string_view name, const auto&... parts) {
    std::cout << std::left << std::setw(12) << name << concat(parts...) << '\n' << std::flush;
  };
  std::optional<Connection> opened;
  const Seconds connecting = time_of([&] {
    opened.emplace(link, ConnectionOptions{.native_backend = true, .silence_limit = 10s});
  });
  Connection& connection = *opened;  // NOLINT(bugprone-unchecked-optional-access): or it has thrown
  row("connect", in_milliseconds(connecting));

  const std::vector<Seconds> trips = time_round_trips(connection.stream(), 2s);
  const Seconds median = trips[trips.size() / 2];
  row("round trip", in_milliseconds(median), ", and ", in_milliseconds(trips.back()),
      " at worst in ", trips.size());
  const OpRate ops = measure_ops(connection, 1s);
  row("small ops", std::llround(ops.ops_per_second), " a second, at ", std::setprecision(2),
      std::fixed, ops.bytes_per_op, " bytes each");
  const Bandwidth bandwidth = measure_bandwidth(connection.stream(), 1500ms, std::size_t{1} << 30);
  row("upload", in_megabits(bandwidth.up_bytes_per_second), " Mbit/s");
  row("download", in_megabits(bandwidth.down_bytes_per_second), " Mbit/s");

  std::cout << "\nEach readback or generated token takes " << in_milliseconds(median)
            << " longer than on the server itself" << latency_advice(median)
            << ".\nA 7B model takes " << format_duration(first_upload_time(bandwidth))
            << " to send, unless the server's cache has it.\n";
}

void print_sessions(const net::Link& link, const std::string& end) {
  const std::vector<SessionSummary> sessions = own_sessions(link, end);
  if (sessions.empty()) {
    std::cout << "you have no sessions on " << link.endpoint << '\n';
    return;
  }
  const auto row = [](const auto& id, const auto& age, const auto& memory, const auto& state,
                      const auto& from) {
    std::cout << std::left << std::setw(18) << id << std::setw(11) << age << std::setw(12) << memory
              << std::setw(14) << state << from << '\n';
  };
  row("SESSION", "AGE", "MEMORY", "STATE", "FROM");
  for (const SessionSummary& session : sessions) {
    row(session.id, format_duration(session.age), format_bytes(session.memory_bytes), session.state,
        session.address);
    std::istringstream lines(session.progress);
    for (std::string line; std::getline(lines, line);) std::cout << "  " << printable(line) << '\n';
  }
}

}  // namespace teletensor::client
