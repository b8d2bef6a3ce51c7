#include "server/supervisor/supervisor.h"

#include <spdlog/fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

#include "schema/local.capnp.h"
#include "server/supervisor/gate.h"
#include "server/supervisor/listener.h"
#include "server/supervisor/metrics.h"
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
      signals_.push_back(net::make_handle(uv_signal_init, loop.uv(), &requested_));
      const auto ring = [](uv_signal_t* signal, int) {
        static_cast<net::AsyncSignal*>(signal->data)->raise();
      };
      net::check_uv(uv_signal_start(signals_.back().get(), ring, number), "watch for signals");
    }
    if (watch_input) input_.emplace(loop, Descriptor(dup(STDIN_FILENO)));
  }

  kj::Promise<void> next() {
    return input_ ? requested_.next().exclusiveJoin(input_->readable()) : requested_.next();
  }

 private:
  net::AsyncSignal requested_;
  std::vector<net::OwnHandle<uv_signal_t>> signals_;
  std::optional<net::Socket> input_;
};

// Answers the commands that an operator runs beside the server.
class OperatorService {
 public:
  OperatorService(net::EventLoop& loop, const StateFolder& state, Sessions& sessions,
                  const GpuWatch& gpus, json constants)
      : loop_(loop),
        state_(state),
        sessions_(sessions),
        gpus_(gpus),
        constants_(std::move(constants)) {}

  void accept(Descriptor socket) {
    // Landlock doesn't keep a worker that may make sockets from this one.
    ucred caller{};
    socklen_t size = sizeof caller;
    if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &caller, &size) != 0 ||
        sessions_.is_worker(caller.pid))
      return;
    auto own = kj::heap<Channel>(loop_, std::move(socket));
    Channel& channel = *own;
    auto answered = channel.receive().then([this, &channel](Packet packet) {
      try {
        const auto request = packet.get<wire::OperatorRequest>();
        if (request.isMeasure()) {
          return sessions_.measure().then(
              [this, &channel](const std::vector<net::DeviceLoad>& loads) {
                answer(channel, "", loads);
              });
        }
        return obey(request).then([this, &channel] { answer(channel, ""); });
      } catch (const Error& error) {
        answer(channel, error.what());
        return kj::Promise<void>(kj::READY_NOW);
      }
    });
    tasks_.add(loop_.within(5s, kj::mv(answered)).attach(kj::mv(own)));
  }

  kj::Promise<void> drained() { return drained_.next(); }

 private:
  kj::Promise<void> obey(wire::OperatorRequest::Reader request) {
    if (request.isKick())
      return sessions_.end(request.getKick().cStr(), std::nullopt, "the operator ended it");
    if (request.isFollowState()) sessions_.follow(state_.read());
    if (request.isDrain())
      tasks_.add(sessions_.drain(std::chrono::seconds(request.getDrain())).then([this] {
        drained_.raise();
      }));
    return kj::READY_NOW;
  }

  void answer(Channel& channel, const std::string& refusal,
              const std::vector<net::DeviceLoad>& loads = {}) const {
    json status = constants_;
    for (const net::DeviceLoad& load : loads) {
      status["loads"].push_back(
          json::array({load.name, load.utilization_text(), load.memory_text(), load.model}));
    }
    status["draining"] = sessions_.is_draining();
    status["gpu_trouble"] = gpus_.trouble() ? json(*gpus_.trouble()) : json();
    status["sessions"] = describe_sessions(sessions_);
    status["parked"] = describe_parked(sessions_);
    channel.send<wire::OperatorReply>([&](wire::OperatorReply::Builder reply) {
      reply.setJson(status.dump(-1, ' ', false, json::error_handler_t::replace));
      reply.setRefusal(refusal);
    });
  }

  net::EventLoop& loop_;
  const StateFolder& state_;
  Sessions& sessions_;
  const GpuWatch& gpus_;
  json constants_;
  net::AsyncSignal drained_;
  net::Tasks tasks_;
};

std::optional<Listening> listen_for_metrics(net::EventLoop& loop, const ServeOptions& options) {
  if (!options.metrics.enabled) return std::nullopt;
  const net::Endpoint usual{"127.0.0.1",
                            options.listen.port == 0 ? std::uint16_t{0} : kMetricsPort};
  try {
    return listen_on(loop, options.metrics.address.value_or(usual), "--metrics");
  } catch (const Error& error) {
    if (options.metrics.address) throw;  // Only a port that nobody asked for may be taken.
    spdlog::warn("there will be no metrics: {}", error.what());
  }
  return std::nullopt;
}

// What the operator has given, or else the address that is listened on.
net::Endpoint public_address(const std::optional<net::Endpoint>& given, const ServeOptions& options,
                             const net::Endpoint& bound) {
  net::Endpoint address = given.value_or(
      net::Endpoint{bound.is_wildcard() ? reachable_host() : options.listen.host, 0});
  if (address.port == 0) address.port = bound.port;
  return address;
}

// Records the address for `invite`, and on the first start prints the owner's link, unless `invite`
// has.
void publish(const StateFolder& state, const net::Endpoint& address, const ServeOptions& options) {
  const Records before = state.read();
  const std::optional<net::Endpoint>& previous = before.address;
  const bool has_owner = previous || std::ranges::count(before.users, "owner", &User::name) > 0;
  const std::string token = has_owner ? "" : state.invite("owner", [](User&) {});

  state.update([&](Records& records) {
    records.address = address;
    records.certified = !options.certificate.empty();
    records.defaults = options.limits;
  });
  if (has_owner) {
    if (previous && *previous != address)
      spdlog::warn("earlier links name {}; edit them to match", concat(*previous));
    spdlog::info("links made earlier still work; `teletensor invite NAME` prints a new one");
    return;
  }
  spdlog::info("the owner's link follows; it is a secret, and is not shown again");
  std::cout << net::Link{token, address, state.pin_for_links()}.reveal() << '\n' << std::flush;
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
  Listening port = listen_on(loop, options.listen, "--listen");
  const net::Endpoint address = public_address(options.advertise, options, port.endpoint);
  Dialler dialler(loop, public_address(options.peer_address, options, port.endpoint),
                  options.current_peers);
  std::optional<Listening> metrics = listen_for_metrics(loop, options);
  Sessions sessions(loop, state, options.worker_arguments, options, dialler);
  Gate gate(loop, state, sessions, {options.certificate, options.private_key});
  wake_gpu_driver(loop, options.devices, options.worker_arguments);
  const WorkerProcess& spare = sessions.warm_up();
  const std::vector<std::string>& devices = sessions.devices();
  GpuWatch gpus(loop, devices);
  if (!spare.why_no_libtorch().empty())
    spdlog::warn("PyTorch clients will be refused: {}", printable(spare.why_no_libtorch()));
  spdlog::info("workers are isolated by: {}", spare.protections());
  if (!spare.weaknesses().empty()) spdlog::warn("isolation: {}", spare.weaknesses());
  if (spare.can_read_key())
    spdlog::warn(
        "so invited users are refused, until that is mended or you choose --isolation off");
  OperatorService service(loop, state, sessions, gpus,
                          {{"version", TELETENSOR_VERSION},
                           {"pid", getpid()},
                           {"listen", concat(port.endpoint)},
                           {"peer_address", concat(dialler.own_address())},
                           {"metrics", metrics ? json(concat(metrics->endpoint)) : json()},
                           {"isolation", spare.protections()},
                           {"devices", devices}});

  net::Tasks tasks;
  tasks.add(
      accept_each(loop, std::move(port.socket), [&](Descriptor socket, const net::Address& peer) {
        gate.accept(std::move(socket), peer.endpoint());
      }));
  tasks.add(accept_each(
      loop, state.listen_for_operator(),
      [&](Descriptor socket, const net::Address&) { service.accept(std::move(socket)); }));
  if (metrics) {
    spdlog::info("metrics are at http://{}/metrics, and a health check at /health",
                 concat(metrics->endpoint));
    tasks.add(serve_metrics(loop, std::move(metrics->socket), sessions, gpus));
  }
  spdlog::info("serving {} on {}; links name {}; the state is in {}", fmt::join(devices, ", "),
               concat(port.endpoint), concat(address), printable(state.path().native()));
  if (dialler.own_address() != address)
    spdlog::info("other servers will dial this one at {}", concat(dialler.own_address()));
  if (port.endpoint.host == "127.0.0.1" || port.endpoint.host == "::1") {
    spdlog::info("only this machine and tunnels to it can connect; --listen 0.0.0.0 admits others");
  }
  if (!options.advertise &&
      (access("/.dockerenv", F_OK) == 0 || access("/run/.containerenv", F_OK) == 0)) {
    spdlog::warn(
        "links name this container's own address; for clients outside it, set "
        "TELETENSOR_ADVERTISE to the host's name and the published port");
  }
  publish(state, address, options);

  loop.run(stop.next().exclusiveJoin(service.drained()));
  if (options.drain > 0s && !sessions.is_draining())
    loop.run(sessions.drain(options.drain).exclusiveJoin(stop.next()));

  spdlog::info("stopping");
  loop.run(sessions.park_all().exclusiveJoin(loop.after(kParkingTime)).exclusiveJoin(stop.next()));
  loop.run(sessions.end_all("the server is shutting down").exclusiveJoin(loop.after(10s)));
}

}  // namespace teletensor::server
