#include "server/supervisor/supervisor.h"

#include <spdlog/fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <sys/resource.h>

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

#include "schema/local.capnp.h"
#include "server/supervisor/gate.h"
#include "server/supervisor/listener.h"
#include "shared/base/error.h"
#include "shared/net/link.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

// Hears whatever means that the server should stop.
class StopRequests {
 public:
  StopRequests(net::EventLoop& loop, bool watch_input) {
    for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
      // Respects nohup.
      if (number == SIGHUP && std::signal(SIGHUP, SIG_IGN) == SIG_IGN) continue;
      signals_.push_back(net::make_handle(uv_signal_init, loop.uv(), &bell_));
      const auto ring = [](uv_signal_t* signal, int) {
        static_cast<net::Bell*>(signal->data)->ring();
      };
      net::check_uv(uv_signal_start(signals_.back().get(), ring, number), "watch for signals");
    }
    if (watch_input) input_.emplace(loop, Descriptor(dup(STDIN_FILENO)));
  }

  kj::Promise<void> next() {
    return input_ ? bell_.next().exclusiveJoin(input_->readable()) : bell_.next();
  }

 private:
  net::Bell bell_;
  std::vector<net::OwnHandle<uv_signal_t>> signals_;
  std::optional<net::Socket> input_;
};

json describe_sessions(const Sessions& sessions) {
  json list = json::array();
  for (const SessionRecord& record : sessions.all()) {
    if (record.id.empty()) continue;
    list.push_back({{"id", record.id},
                    {"user", record.user},
                    {"peer", record.peer},
                    {"pid", record.worker->pid()},
                    {"seconds", (std::chrono::steady_clock::now() - record.started) / 1s},
                    {"ops", record.worker->ops()},
                    {"memory_bytes", record.worker->memory_bytes()}});
  }
  return list;
}

kj::Promise<void> answer_operator(kj::Own<Channel> channel, const StateFolder& state,
                                  Sessions& sessions, const json& constants) {
  kj::Promise<Packet> request = channel->receive();
  return request.then([&, channel = kj::mv(channel)](Packet packet) mutable {
    if (packet.get<wire::OperatorRequest>().isEndRevokedSessions())
      sessions.end_revoked(state.read());
    json status = constants;
    status["sessions"] = describe_sessions(sessions);
    channel->send<wire::OperatorReply>(
        [&](wire::OperatorReply::Builder reply) { reply.setJson(status.dump()); });
  });
}

// What the operator has given, or else the address that is listened on.
net::Endpoint public_address(const std::optional<net::Endpoint>& given, const ServeOptions& options,
                             const net::Endpoint& bound) {
  net::Endpoint address = given.value_or(
      net::Endpoint{bound.is_wildcard() ? reachable_host() : options.listen.host, 0});
  if (address.port == 0) address.port = bound.port;
  return address;
}

// Records the address for `invite`, and on the first start prints the owner's link.
void publish(const StateFolder& state, const net::Endpoint& address) {
  const std::optional<net::Endpoint> previous = state.read().address;
  const std::string token = previous ? "" : state.invite("owner", std::nullopt);
  state.update([&](Records& records) { records.address = address; });
  if (previous) {
    if (*previous != address)
      spdlog::warn("earlier links name {}; edit them to match", concat(*previous));
    spdlog::info("links made earlier still work; `teletensor invite NAME` prints a new one");
    return;
  }
  spdlog::info("the owner's link follows; it is a secret, and is not shown again");
  std::cout << net::Link{token, address, state.key().pin()}.reveal() << '\n' << std::flush;
}

// A worker has two for each other worker of each group, and inherits this limit.
void allow_many_sockets() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace

void serve(const StateFolder& state, const ServeOptions& options) {
  allow_many_sockets();
  const Descriptor claim = state.claim();
  state.read();  // A damaged file stops the server here, rather than each client later.
  net::EventLoop loop;
  StopRequests stop(loop, options.stop_at_end_of_input);
  Listening port = listen_on(loop, options.listen);
  const net::Endpoint address = public_address(options.advertise, options, port.endpoint);
  Dialler dialler(loop, public_address(options.peer_address, options, port.endpoint),
                  options.peers);
  Sessions sessions(loop, options.worker_arguments, dialler);
  Gate gate(loop, state, sessions, options.memory_limit_bytes);
  const std::vector<std::string> devices = sessions.warm_up();
  const json constants = {{"version", TELETENSOR_VERSION},
                          {"pid", getpid()},
                          {"listen", concat(port.endpoint)},
                          {"peer_address", concat(dialler.own_address())},
                          {"devices", devices}};

  net::Tasks tasks;
  tasks.add(
      accept_each(loop, std::move(port.socket), [&](Descriptor socket, const net::Address& peer) {
        gate.accept(std::move(socket), peer.endpoint());
      }));
  tasks.add(
      accept_each(loop, state.listen_for_operator(), [&](Descriptor socket, const net::Address&) {
        auto channel = kj::heap<Channel>(loop, std::move(socket));
        tasks.add(loop.within(5s, answer_operator(kj::mv(channel), state, sessions, constants)));
      }));
  spdlog::info("serving {} on {}; links name {}; the state is in {}", fmt::join(devices, ", "),
               concat(port.endpoint), concat(address), printable(state.path().native()));
  if (dialler.own_address() != address)
    spdlog::info("other servers will dial this one at {}", concat(dialler.own_address()));
  if (port.endpoint.host == "127.0.0.1" || port.endpoint.host == "::1") {
    spdlog::info("only this machine and tunnels to it can connect; --listen 0.0.0.0 admits others");
  }
  publish(state, address);

  loop.run(stop.next());
  spdlog::info("stopping");
  loop.run(sessions.end_all("the server is shutting down").exclusiveJoin(loop.after(10s)));
}

}  // namespace teletensor::server
