#include "client/connection/handshake.h"

#include "shared/base/error.h"
#include "shared/collective/wire.h"

namespace teletensor::client {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kDialTime = 4s;
constexpr auto kTicketTime = 125s;  // The server may first have to start a worker.
constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;

std::string reason_of(const kj::Exception& error) {
  return printable(error.getDescription().cStr());
}

class Handshake {
 public:
  Handshake(net::EventLoop& loop, const net::Link& link, std::shared_ptr<net::Traffic> traffic,
            kj::Promise<void> cancelled)
      : loop_(loop), link_(link), traffic_(std::move(traffic)), cancelled_(cancelled.fork()) {}

  Attached run(wire::Listener::Client listener, wire::Entrance::Backend backend) {
    resolve();
    try {
      kj::Own<net::RpcConnection> gate = dial("", link_.pin);
      auto request = gate->bootstrap<wire::Gate>().openRequest();
      request.setVersions(wire::VERSIONS);
      request.setToken(net::as_data(link_.token));
      const auto response = await(request.send().dropPipeline(), Clock::now() + kTicketTime);
      return enter(ticket_in(response.getAdmission()), kj::mv(listener), backend);
    } catch (const kj::Exception& error) {
      throw Error(ErrorKind::kUnreachable, "the server at ", link_.endpoint,
                  " broke off while starting the session: ", reason_of(error),
                  "; try again, or see the server's log");
    }
  }

  collective::Roster meet(const std::string& group, const collective::Entry& entry,
                          const collective::CollectiveConfig& config,
                          std::chrono::milliseconds timeout) {
    resolve();
    try {
      kj::Own<net::RpcConnection> gate = dial("", link_.pin);
      auto request = gate->bootstrap<wire::Gate>().meetRequest();
      request.setToken(net::as_data(link_.token));
      request.setGroup(group);
      wire::write(request.initEntry(), entry);
      wire::write(request.initConfig(), config);
      request.setTimeoutMs(timeout.count());
      const auto response =
          await(request.send().dropPipeline(), Clock::now() + timeout + kDialTime);
      if (response.hasFailure()) throw wire::read(response.getFailure());
      return wire::read(response.getRoster());
    } catch (const kj::Exception& error) {
      throw Error(ErrorKind::kUnreachable, "the rendezvous at ", link_.endpoint,
                  " broke off before the group had formed: ", reason_of(error),
                  "; register again, or see that server's log");
    }
  }

 private:
  void resolve() {
    try {
      addresses_ = await(net::resolve(loop_, link_.endpoint), deadline_);
    } catch (const kj::Exception& error) {
      throw Error(ErrorKind::kUnreachable, "can't find the host of ", link_.endpoint, ": ",
                  reason_of(error), "; check the name in the link, and your network or VPN");
    }
  }

  template <class T>
  T await(kj::Promise<T> promise, Clock::time_point deadline) {
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    return loop_.run(loop_.within(limit, kj::mv(promise))
                         .exclusiveJoin(cancelled_.addBranch().then(
                             []() -> kj::Promise<T> { return net::disconnected("cancelled"); })));
  }

  // Tries the host's addresses in turn, and keeps the one that answers at the front.
  kj::Own<net::Socket> connect() {
    for (;; addresses_.erase(addresses_.begin())) {
      try {
        const auto share = (deadline_ - Clock::now()) / std::ssize(addresses_);
        return await(net::connect(loop_, addresses_.front()), Clock::now() + share);
      } catch (const kj::Exception& error) {
        if (addresses_.size() > 1) continue;
        throw Error(
            ErrorKind::kUnreachable, "can't reach ", link_.endpoint, ": ", reason_of(error),
            "; check that `teletensor serve` is running there, that its --listen address "
            "is open to this machine (0.0.0.0 for all), and that no firewall blocks the port");
      }
    }
  }

  kj::Own<net::RpcConnection> dial(const std::string& server_name, std::string_view pin) {
    auto stream = kj::heap<net::TlsStream>(connect(), tls_, traffic_);
    try {
      await(stream->connect(server_name), deadline_);
    } catch (const kj::Exception& error) {
      throw Error(ErrorKind::kUnreachable, link_.endpoint,
                  " accepted the connection but TLS failed: ", reason_of(error),
                  "; check that this port is a running teletensor server's");
    }
    if (stream->peer_pin() == pin)
      return kj::heap<net::RpcConnection>(kj::mv(stream), kMaxMessageBytes);
    if (!server_name.empty()) kj::throwFatalException(net::disconnected("its worker is gone"));
    throw Error(
        ErrorKind::kWrongPin, "the key of the server at ", link_.endpoint,
        " does not match the link's pin, so nothing was sent to it. Either the server has a "
        "new key, or another machine is answering; ask its operator for a new link");
  }

  wire::Ticket::Reader ticket_in(wire::Admission::Reader admission) const {
    check_versions(wire::VERSIONS, admission.getVersions(), link_.endpoint);
    if (admission.isTicket()) return admission.getTicket();
    if (admission.isUnknownToken()) {
      throw Error(ErrorKind::kDenied, "the server at ", link_.endpoint,
                  " does not accept the link's token: it is wrong or was revoked; ask the operator "
                  "for a new link from `teletensor invite NAME`");
    }
    throw Error(
        ErrorKind::kUnreachable, "the server at ", link_.endpoint, " can't start a session: ",
        admission.isUnavailable() ? printable(admission.getUnavailable().cStr()) : "refused",
        "; try again later, or tell its operator");
  }

  Attached enter(wire::Ticket::Reader ticket, wire::Listener::Client listener,
                 wire::Entrance::Backend backend) {
    deadline_ = Clock::now() + kDialTime;
    kj::Own<net::RpcConnection> rpc = dial(ticket.getServerName(), net::as_view(ticket.getPin()));
    auto request = rpc->bootstrap<wire::Entrance>().attachRequest();
    request.setSecret(ticket.getSecret());
    request.setListener(kj::mv(listener));
    request.setBackend(backend);
    const auto response = await(request.send().dropPipeline(), Clock::now() + kDialTime);
    if (response.hasRefusal()) {
      throw Error(ErrorKind::kDenied, "the server at ", link_.endpoint,
                  " can't run this session: ", printable(response.getRefusal().cStr()));
    }
    Welcome welcome{{},
                    response.getPeerAddress(),
                    response.getPeerName(),
                    std::string(net::as_view(ticket.getPin()))};
    for (const auto device : response.getDevices())
      welcome.devices.push_back({device.getKind(), device.getIndex()});
    return {kj::mv(rpc), response.getSession(), std::move(welcome)};
  }

  net::EventLoop& loop_;
  const net::Link& link_;
  std::shared_ptr<net::Traffic> traffic_;
  kj::ForkedPromise<void> cancelled_;
  net::TlsContext tls_;
  Clock::time_point deadline_ = Clock::now() + kDialTime;
  std::vector<net::Address> addresses_;
};

}  // namespace

Attached attach(net::EventLoop& loop, const net::Link& link, wire::Listener::Client listener,
                const std::shared_ptr<net::Traffic>& traffic, kj::Promise<void> cancelled,
                wire::Entrance::Backend backend) {
  return Handshake(loop, link, traffic, kj::mv(cancelled)).run(kj::mv(listener), backend);
}

collective::Roster meet(net::EventLoop& loop, const std::string& group,
                        const collective::Entry& entry, const collective::CollectiveConfig& config,
                        std::chrono::milliseconds timeout, kj::Promise<void> cancelled) {
  const net::Link link = net::Link::parse(config.global_address.value_or(""));
  return Handshake(loop, link, std::make_shared<net::Traffic>(), kj::mv(cancelled))
      .meet(group, entry, config, timeout);
}

void check_versions(wire::VersionRange::Reader client, wire::VersionRange::Reader server,
                    const net::Endpoint& endpoint) {
  const bool client_too_old = client.getNewest() < server.getOldest();
  if (!client_too_old && server.getNewest() >= client.getOldest()) return;
  throw Error(ErrorKind::kVersion, "the server at ", endpoint, " speaks protocol versions ",
              server.getOldest(), " to ", server.getNewest(), " and this client ",
              client.getOldest(), " to ", client.getNewest(), "; upgrade teletensor on ",
              client_too_old ? "this machine" : "the server");
}

}  // namespace teletensor::client
