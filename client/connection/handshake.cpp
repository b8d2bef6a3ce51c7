#include "client/connection/handshake.h"

#include "shared/base/error.h"
#include "shared/collective/wire.h"

namespace teletensor::client {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kLookupTime = 20s;  // A resolver gives each of its servers 5 s.
constexpr auto kDialTime = 4s;     // To connect, and as much again for TLS.
constexpr auto kWorkerTime = 25s;  // For TLS with a new worker, on a machine that may be very busy.
constexpr auto kRefusalTime = 15s;
constexpr auto kTicketTime = 125s;  // The server may first have to start a worker.
constexpr auto kAttachTime = 60s;   // The index of a large cache takes a while on a slow link.
constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;

std::string reason_of(const kj::Exception& error) {
  return printable(error.getDescription().cStr());
}

// See Pass::patience. A tunnel's user restarts it by hand, so that gets as long as the session
// lasts.
std::chrono::seconds patience_for(const net::Address& dialled, const net::TlsStream& stream,
                                  const wire::Entrance::AttachResults::Reader& server) {
  const std::string host = dialled.endpoint().host;
  if (!host.starts_with("127.") && host != "::1") return kRefusalTime;
  const bool is_direct =
      server.getHost().cStr() == net::host_name() &&
      (server.getClientPort() == 0 || server.getClientPort() == stream.own_port());
  return is_direct ? 0s : 2 * std::chrono::seconds(server.getLingerSeconds());
}

std::vector<SessionSummary> read_sessions(capnp::List<wire::SessionSummary>::Reader list) {
  std::vector<SessionSummary> all;
  for (const auto one : list) {
    const char* const state = one.getConnected() ? "connected" : "disconnected";
    all.push_back({printable(one.getId().cStr()), printable(one.getAddress().cStr()),
                   std::chrono::seconds(one.getSeconds()), one.getMemoryBytes(),
                   one.hasState() ? printable(one.getState().cStr()) : state, one.getProgress(),
                   one.getOps(), one.getSentBytes(), one.getReceivedBytes()});
  }
  return all;
}

class Handshake {
 public:
  Handshake(net::EventLoop& loop, const net::Link& link, std::shared_ptr<net::Traffic> traffic,
            kj::Promise<void> cancelled, Progress progress = {})
      : loop_(loop),
        link_(link),
        traffic_(std::move(traffic)),
        cancelled_(cancelled.fork()),
        progress_(std::move(progress)) {}

  Attached run(wire::Listener::Client listener, wire::Entrance::Backend backend) {
    resolve();
    try {
      kj::Own<net::RpcConnection> gate = dial_gate();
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
    const auto request = [&](wire::Gate::Client gate) {
      auto meeting = gate.meetRequest();
      meeting.setGroup(group);
      wire::write(meeting.initEntry(), entry);
      wire::write(meeting.initConfig(), config);
      meeting.setTimeoutMs(timeout.count());
      return meeting;
    };
    return ask_gate<collective::Roster>(
        " before the group had formed", timeout, request,
        [](const auto& response) { return wire::read(response.getRoster()); });
  }

  kj::Own<net::RpcConnection> redial(const Pass& pass, wire::Gate::Wish wish,
                                     bool is_new_worker = false) {
    resolve();
    kj::Own<net::TlsStream> stream;
    try {
      stream = secure(pass.server_name, is_new_worker);
    } catch (const Error&) {
      if (!all_refused_) throw;
      throw Refused(ErrorKind::kUnreachable,
                    "nothing listens there any more, so the server has stopped");
    }
    const std::string pin = stream->peer_pin();
    if (pin != pass.worker_pin && pin != pass.server_pin)
      throw Error(ErrorKind::kWrongPin, "another machine answers at ", link_.endpoint);
    auto rpc = kj::heap<net::RpcConnection>(kj::mv(stream), kMaxMessageBytes);
    if (pin == pass.worker_pin) return rpc;
    if (pass.may_be_parked && !is_new_worker) {
      inquire(*rpc, pass, wish);
      return redial(pass, wish, /*is_new_worker=*/true);
    }
    if (is_new_worker) throw Error(ErrorKind::kUnreachable, "its worker has gone again");
    auto request = rpc->bootstrap<wire::Gate>().endReasonRequest();
    request.setSecret(net::as_data(pass.secret));
    const auto response = await(request.send().dropPipeline(), Clock::now() + kDialTime);
    throw Error(ErrorKind::kSessionEnded, printable(response.getReason().cStr()));
  }

  std::vector<SessionSummary> sessions(const std::string& end) {
    const auto request = [&](wire::Gate::Client gate) {
      auto listing = gate.sessionsRequest();
      listing.setEnd(end);
      return listing;
    };
    return ask_gate<std::vector<SessionSummary>>("", kDialTime, request, [](const auto& response) {
      return read_sessions(response.getSessions());
    });
  }

  Overview overview() {
    const auto request = [](wire::Gate::Client gate) { return gate.overviewRequest(); };
    return ask_gate<Overview>("", kDialTime, request, [](const auto& response) {
      Overview found{
          {}, read_sessions(response.getSessions()), response.getQuotaBytes(), Clock::now()};
      for (const auto device : response.getDevices())
        found.devices.push_back(net::DeviceLoad::read(device));
      return found;
    });
  }

 private:
  // Returns if the session has a worker.
  void inquire(net::RpcConnection& gate, const Pass& pass, wire::Gate::Wish wish) {
    auto request = gate.bootstrap<wire::Gate>().inquireRequest();
    request.setSecret(net::as_data(pass.secret));
    request.setWish(wish);
    const auto response = await(request.send().dropPipeline(), Clock::now() + kDialTime);
    const wire::Fate::Reader fate = response.getFate();
    if (fate.isEnded()) throw Error(ErrorKind::kSessionEnded, printable(fate.getEnded().cStr()));
    if (fate.isParked()) throw Parked(ErrorKind::kUnreachable, printable(fate.getParked().cStr()));
  }

  // Makes one request of the supervisor, with the link's token, and reads its answer.
  template <class Result, class MakeRequest, class Read>
  Result ask_gate(std::string_view when, Clock::duration patience, const MakeRequest& make_request,
                  const Read& read) {
    resolve();
    try {
      kj::Own<net::RpcConnection> gate = dial_gate();
      auto request = make_request(gate->bootstrap<wire::Gate>());
      request.setToken(net::as_data(link_.token));
      const auto response =
          await(request.send().dropPipeline(), Clock::now() + patience + kDialTime);
      if (response.hasFailure()) throw wire::read(response.getFailure());
      return read(response);
    } catch (const kj::Exception& error) {
      if (error.getType() == kj::Exception::Type::UNIMPLEMENTED) {
        throw Error(ErrorKind::kVersion, "the server at ", link_.endpoint,
                    " is too old for that; upgrade teletensor there");
      }
      throw Error(ErrorKind::kUnreachable, "the server at ", link_.endpoint, " broke off", when,
                  ": ", reason_of(error), "; try again, or see the server's log");
    }
  }

  template <class... Parts>
  void passed(Stage stage, const Parts&... finding) const {
    if (progress_) progress_(stage, concat(finding...));
  }

  void resolve() {
    try {
      addresses_ = await(net::resolve(loop_, link_.endpoint), Clock::now() + kLookupTime);
    } catch (const kj::Exception& error) {
      if (error.getType() == kj::Exception::Type::OVERLOADED) {
        throw Error(
            ErrorKind::kUnreachable, "looking up the host of ", link_.endpoint,
            " got no answer within ", format_duration(kLookupTime),
            "; check your DNS servers and your VPN, or put the server's IP address in the link");
      }
      throw Error(ErrorKind::kUnreachable, "can't find the host of ", link_.endpoint, ": ",
                  reason_of(error), "; check the name in the link, and your network or VPN");
    }
    passed(Stage::kName, link_.endpoint.host, " is ", addresses_.front().endpoint().host);
  }

  template <class T>
  T await(kj::Promise<T> promise, Clock::time_point deadline) {
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    return client::await(loop_, kj::mv(promise), limit, cancelled_.addBranch());
  }

  // Tries the host's addresses in turn, and keeps the one that answers at the front.
  kj::Own<net::Socket> connect() {
    const Clock::time_point deadline = Clock::now() + kDialTime;
    for (bool refused = true;; addresses_.erase(addresses_.begin())) {
      try {
        const auto share = (deadline - Clock::now()) / std::ssize(addresses_);
        return await(net::connect(loop_, addresses_.front()), Clock::now() + share);
      } catch (const kj::Exception& error) {
        refused &= error.getDescription() == describe_errno(ECONNREFUSED).c_str();
        if (addresses_.size() > 1) continue;
        all_refused_ = refused;
        throw Error(
            ErrorKind::kUnreachable, "can't reach ", link_.endpoint, ": ", reason_of(error),
            "; check that `teletensor serve` is running there, that its --listen address "
            "is open to this machine (0.0.0.0 for all), and that no firewall blocks the port");
      }
    }
  }

  kj::Own<net::TlsStream> secure(const std::string& server_name, bool is_new_worker = false) {
    auto stream = kj::heap<net::TlsStream>(connect(), tls_, traffic_);
    passed(Stage::kPort, link_.endpoint.port, " is open");
    try {
      await(stream->connect(server_name), Clock::now() + (is_new_worker ? kWorkerTime : kDialTime));
    } catch (const kj::Exception& error) {
      if (is_new_worker) {
        throw Error(ErrorKind::kUnreachable, "the server at ", link_.endpoint,
                    " started a session, but its worker did not answer: ", reason_of(error),
                    "; the machine may be overloaded, so try again, or see the server's log");
      }
      throw Error(ErrorKind::kUnreachable, link_.endpoint,
                  " accepted the connection but TLS failed: ", reason_of(error),
                  "; check that this port is a running teletensor server's");
    }
    return stream;
  }

  kj::Own<net::RpcConnection> dial_gate() {
    if (link_.is_certified()) tls_.trust_authorities();
    kj::Own<net::TlsStream> stream =
        secure(link_.is_certified() ? wire::CERTIFIED_NAME.get().cStr() : "");
    if (!link_.is_certified() && stream->peer_pin() != link_.pin) {
      throw Error(
          ErrorKind::kWrongPin, "the key of the server at ", link_.endpoint,
          " does not match the link's pin, so nothing was sent to it. Either the server has a "
          "new key, or another machine is answering; ask its operator for a new link");
    }
    if (const auto why =
            link_.is_certified() ? stream->distrust(link_.endpoint.host) : std::nullopt) {
      throw Error(ErrorKind::kWrongPin, "the certificate of the server at ", link_.endpoint,
                  " is not trusted, so nothing was sent to it: ", *why,
                  "; tell its operator, or name your own authority's file in SSL_CERT_FILE");
    }
    passed(Stage::kTls,
           link_.is_certified() ? "its certificate is trusted" : "its key matches the link's pin");
    return kj::heap<net::RpcConnection>(kj::mv(stream), kMaxMessageBytes);
  }

  wire::Ticket::Reader ticket_in(wire::Admission::Reader admission) {
    check_versions(wire::VERSIONS, admission.getVersions(), link_.endpoint);
    protocol_ = std::min(wire::VERSIONS->getNewest(), admission.getVersions().getNewest());
    passed(Stage::kVersions, "both speak protocol ", protocol_);
    if (admission.isTicket()) return admission.getTicket();
    if (admission.isExpired()) {
      throw Error(ErrorKind::kDenied, "the invitation to the server at ", link_.endpoint,
                  " has expired; ask its operator to renew it with `teletensor invite NAME "
                  "--expires TIME`");
    }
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
    progress_ = {};  // The second connection goes the way of the first.
    Pass pass{ticket.getServerName(), std::string(net::as_view(ticket.getSecret())),
              std::string(net::as_view(ticket.getPin())),
              std::string(net::as_view(ticket.getServerPin()))};
    kj::Own<net::TlsStream> stream = secure(pass.server_name, /*is_new_worker=*/true);
    if (stream->peer_pin() != pass.worker_pin)
      kj::throwFatalException(net::disconnected("its worker is gone"));
    auto rpc = kj::heap<net::RpcConnection>(kj::mv(stream), kMaxMessageBytes);
    auto request = rpc->bootstrap<wire::Entrance>().attachRequest();
    request.setSecret(ticket.getSecret());
    request.setListener(kj::mv(listener));
    request.setBackend(backend);
    const auto response = await(request.send().dropPipeline(), Clock::now() + kAttachTime);
    if (response.hasRefusal()) {
      throw Error(ErrorKind::kDenied, "the server at ", link_.endpoint,
                  " can't run this session: ", printable(response.getRefusal().cStr()));
    }
    pass.patience = patience_for(addresses_.front(), rpc->stream(), response);
    pass.may_be_parked = response.getParkSeconds() > 0;
    Welcome welcome{.peer_address = response.getPeerAddress(),
                    .peer_name = response.getPeerName(),
                    .worker_pin = pass.worker_pin,
                    .server_pin = pass.server_pin,
                    .id = printable(pass.server_name.substr(0, pass.server_name.find('.'))),
                    .linger = std::chrono::seconds(response.getLingerSeconds()),
                    .park = std::chrono::seconds(response.getParkSeconds()),
                    .protocol = protocol_};
    for (const auto device : response.getDevices())
      welcome.devices.push_back({device.getKind(), device.getIndex()});
    std::vector<std::uint64_t> ceilings;
    for (const std::uint64_t size_bytes : response.getCeilings()) ceilings.push_back(size_bytes);
    return {kj::mv(rpc),
            response.getSession(),
            std::move(welcome),
            std::move(pass),
            std::string(net::as_view(response.getCacheIndex())),
            std::move(ceilings)};
  }

  net::EventLoop& loop_;
  const net::Link& link_;
  std::shared_ptr<net::Traffic> traffic_;
  kj::ForkedPromise<void> cancelled_;
  Progress progress_;
  std::uint16_t protocol_ = 0;
  net::TlsContext tls_;
  std::vector<net::Address> addresses_;
  bool all_refused_ = false;
};

}  // namespace

Attached attach(net::EventLoop& loop, const net::Link& link, wire::Listener::Client listener,
                const std::shared_ptr<net::Traffic>& traffic, kj::Promise<void> cancelled,
                wire::Entrance::Backend backend, const Progress& progress) {
  return Handshake(loop, link, traffic, kj::mv(cancelled), progress).run(kj::mv(listener), backend);
}

kj::Own<net::RpcConnection> redial(net::EventLoop& loop, const net::Link& link, const Pass& pass,
                                   const std::shared_ptr<net::Traffic>& traffic,
                                   kj::Promise<void> cancelled, wire::Gate::Wish wish) {
  return Handshake(loop, link, traffic, kj::mv(cancelled)).redial(pass, wish);
}

std::vector<SessionSummary> own_sessions(const net::Link& link, const std::string& end) {
  net::EventLoop loop;
  return Handshake(loop, link, std::make_shared<net::Traffic>(), kj::NEVER_DONE).sessions(end);
}

Overview overview_of(const net::Link& link) {
  net::EventLoop loop;
  return Handshake(loop, link, std::make_shared<net::Traffic>(), kj::NEVER_DONE).overview();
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
