#include "server/cli/operator_commands.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "schema/local.capnp.h"
#include "server/ipc/channel.h"
#include "shared/base/error.h"
#include "shared/net/link.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

// The running server's status after the request; an empty object if none runs.
json ask_server(const StateFolder& state, bool end_revoked_sessions) {
  Descriptor socket = state.connect_as_operator();
  if (!socket) return json::object();
  net::EventLoop loop;
  Channel channel(loop, std::move(socket));
  channel.send<wire::OperatorRequest>([&](wire::OperatorRequest::Builder request) {
    if (end_revoked_sessions) request.setEndRevokedSessions();
  });
  try {
    Packet reply = loop.run(loop.within(4s, channel.receive()));
    return json::parse(reply.get<wire::OperatorReply>().getJson().cStr());
  } catch (const kj::Exception& error) {
    throw Error(ErrorKind::kSilence, "the running server did not answer (",
                error.getDescription().cStr(), "); see its log, or restart it");
  }
}

void print_table(const json& status) {
  if (status["running"]) {
    fmt::print("teletensor {} is serving {} on {} (process {})\n",
               status["version"].get<std::string>(),
               fmt::join(status["devices"].get<std::vector<std::string>>(), ", "),
               status["listen"].get<std::string>(), status["pid"].get<int>());
  } else {
    fmt::print("no server is running on {}; start one with `teletensor serve`\n",
               status["state"].get<std::string>());
  }
  if (!status["users"].empty()) fmt::print("\n{:<20} {:>5}  {}\n", "USER", "LINKS", "MEMORY LIMIT");
  for (const json& user : status["users"]) {
    const std::uint64_t limit = user["memory_limit_bytes"];
    fmt::print("{:<20} {:>5}  {}\n", user["name"].get<std::string>(), user["links"].get<int>(),
               limit == 0 ? "-" : format_bytes(limit));
  }
  constexpr std::string_view kRow = "{:<16}  {:<20} {:>8} {:>10} {:>12}  {}\n";
  if (status["sessions"].empty()) return;
  fmt::print("\n");
  fmt::print(kRow, "SESSION", "USER", "SECONDS", "MEMORY", "OPS", "FROM");
  for (const json& session : status["sessions"]) {
    fmt::print(kRow, session["id"].get<std::string>(), session["user"].get<std::string>(),
               session["seconds"].get<std::uint64_t>(), format_bytes(session["memory_bytes"]),
               session["ops"].get<std::uint64_t>(), session["peer"].get<std::string>());
  }
}

}  // namespace

void invite(const StateFolder& state, const std::string& name,
            std::optional<std::uint64_t> memory_limit_bytes,
            const std::optional<net::Endpoint>& address) {
  const std::optional<net::Endpoint> advertised = state.read().address;
  const net::Endpoint usual = advertised.value_or(net::Endpoint{"127.0.0.1", net::kDefaultPort});
  net::Link link{.endpoint = address.value_or(usual), .pin = state.key().pin()};
  if (link.endpoint.port == 0) link.endpoint.port = usual.port;
  if (!advertised && !address) {
    std::cerr << "teletensor: no server has started on " << printable(state.path().native())
              << " yet, so this link names " << usual << "; --advertise HOST:PORT changes that\n";
  }
  link.token = state.invite(name, memory_limit_bytes);
  std::cout << link.reveal() << '\n';
}

void revoke(const StateFolder& state, const std::string& name) {
  state.revoke(name);
  std::cerr << "teletensor: revoked every link of " << name << '\n';
  ask_server(state, /*end_revoked_sessions=*/true);
}

bool print_status(const StateFolder& state, bool as_json) {
  json status = ask_server(state, /*end_revoked_sessions=*/false);
  const bool running = !status.empty();
  const Records records = state.read();
  status["running"] = running;
  status["state"] = printable(state.path().native());
  status["address"] = records.address ? json(concat(*records.address)) : json();
  if (!running) status["sessions"] = json::array();
  status["users"] = json::array();
  for (const User& user : records.users) {
    status["users"].push_back({{"name", printable(user.name)},
                               {"links", user.token_hashes.size()},
                               {"memory_limit_bytes", user.memory_limit_bytes}});
  }
  if (as_json) {
    std::cout << status.dump(2, ' ', false, json::error_handler_t::replace) << '\n';
  } else {
    print_table(status);
  }
  return running;
}

}  // namespace teletensor::server
