#include "client/cli/link_commands.h"

#include <iomanip>
#include <iostream>

#include "client/connection/handshake.h"
#include "shared/base/findings.h"

namespace teletensor::client {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

template <class Action>
double seconds_for(const Action& action) {
  const Clock::time_point start = Clock::now();
  action();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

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

std::string describe_latency(Stream& stream) {
  std::array<double, 9> trips{};
  for (double& trip : trips) trip = 1000 * seconds_for([&] { stream.synchronize(); });
  std::ranges::sort(trips);
  const double median = trips[trips.size() / 2];
  return concat(std::setprecision(3), median, " ms for each readback",
                median > 20 ? "; read results back every few steps, rather than in each" : "");
}

// Its pieces are too small to be cached, and it doubles their number until they take half a second.
std::string describe_bandwidth(Stream& stream) {
  const std::string piece = net::random_bytes(net::kMinCachedBytes - 8);
  std::string room(wire::CHUNK_BYTES, '\0');
  const StorageId storage = stream.allocate(DeviceId{}, room.size());
  const auto bytes_per_second = [&](std::size_t size_bytes, const auto& start_one) {
    for (std::size_t count = 1;; count *= 2) {
      const double seconds = seconds_for([&] {
        for (std::size_t i = 0; i < count; ++i) start_one();
        stream.synchronize();
      });
      if (seconds > 0.5 || count * size_bytes >= std::size_t{128} << 20)
        return double(count * size_bytes) / seconds;
    }
  };
  const double up =
      bytes_per_second(piece.size(), [&] { stream.upload(storage, 0, piece, nullptr); });
  const double down = bytes_per_second(room.size(), [&] {
    stream.download_later(storage, 0, room, [](const std::exception_ptr&) {});
  });
  const std::chrono::seconds first_upload(std::llround(14e9 / up));
  return concat(
      std::llround(up * 8e-6), " Mbit/s up and ", std::llround(down * 8e-6), " down",
      first_upload > 10min
          ? concat("; a 7B model would take ", format_duration(first_upload),
                   " to send once, unless the operator runs `teletensor cache add` on a copy there")
          : "");
}

}  // namespace

bool check_link(std::string_view link) {
  std::unique_ptr<Connection> connection;
  try {
    connection = connect_in_steps(net::Link::parse(link));
  } catch (const Error& error) {
    print_finding(Finding::kFailed, "link", error.what());
  }
  return connection && passes("latency", [&] { return describe_latency(connection->stream()); }) &&
         passes("bandwidth", [&] { return describe_bandwidth(connection->stream()); });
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
    row(session.id, format_duration(session.age), format_bytes(session.memory_bytes),
        session.connected ? "connected" : "disconnected", session.address);
  }
}

}  // namespace teletensor::client
