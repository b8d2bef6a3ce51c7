#include "server/supervisor/gate.h"

#include <spdlog/spdlog.h>

#include "schema/teletensor.capnp.h"
#include "shared/base/error.h"
#include "shared/collective/wire.h"
#include "shared/net/client_hello.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kHandshakeTime = 5s;
constexpr auto kTicketTime = 130s;  // Long enough for a worker to start.
// All the peers of a group may come to their rendezvous at the same moment.
constexpr std::size_t kMaxPending = collective::kMaxPeers + 512;
constexpr std::uint16_t kFirstParkingVersion = 5;
constexpr const char* kRefusedToken = "the server does not accept the link's token";
constexpr std::size_t kMaxVisitBytes = std::size_t{32} << 10;
// Cap'n Proto holds what it sends to its limit as well, and the largest roster must fit.
constexpr std::size_t kMaxMessageBytes = collective::kMaxPeers * 2048;

}  // namespace

struct Gate::PendingConnection {
  std::string peer;
  kj::Own<net::Socket> socket;
  std::string hello;
  bool asked = false;
  std::chrono::milliseconds stay{};  // How long it may remain, after the time for a handshake.
  kj::Canceler meeting;
  net::AsyncSignal evicted;
  std::optional<net::RpcConnection> rpc;
};

class Gate::Server final : public wire::Gate::Server {
 public:
  Server(Gate& gate, PendingConnection& connection) : gate_(gate), connection_(connection) {}

 protected:
  kj::Promise<void> open(OpenContext context) override {
    if (std::exchange(connection_.asked, true)) return net::disconnected("one call per connection");
    auto admission = context.getResults().initAdmission();
    const wire::VersionRange::Reader ours = wire::VERSIONS;
    const wire::VersionRange::Reader theirs = context.getParams().getVersions();
    admission.setVersions(ours);
    if (theirs.getOldest() > ours.getNewest() || theirs.getNewest() < ours.getOldest()) {
      spdlog::warn("refused {}: it speaks protocol versions {} to {}", connection_.peer,
                   theirs.getOldest(), theirs.getNewest());
      admission.setNoCommonVersion();
      return kj::READY_NOW;
    }
    try {
      return admit(net::sha256(net::as_view(context.getParams().getToken())), admission,
                   /*can_wake=*/theirs.getNewest() >= kFirstParkingVersion);
    } catch (const Error& error) {
      spdlog::error("refused {}: {}", connection_.peer, error.what());
      admission.setUnavailable("it has a fault, which its log describes");
      return kj::READY_NOW;
    }
  }

  kj::Promise<void> meet(MeetContext context) override {
    if (std::exchange(connection_.asked, true)) return net::disconnected("one call per connection");
    const auto request = context.getParams();
    auto answer = [context](const Rendezvous::Result& result) mutable {
      if (const auto* const roster = std::get_if<collective::Roster>(result.get())) {
        wire::write(context.getResults().initRoster(), *roster);
      } else {
        wire::write(context.getResults().initFailure(), std::get<Error>(*result));
      }
    };
    try {
      const std::string user =
          user_with(request.getToken(),
                    "the rendezvous does not accept the token in global_address")
              .name;
      const std::chrono::milliseconds timeout = wire::read_timeout(request.getTimeoutMs());
      let_stay(timeout);
      return connection_.meeting
          .wrap(gate_.rendezvous_.meet(user, request.getGroup(), wire::read(request.getEntry()),
                                       wire::read(request.getConfig()), timeout))
          .then(kj::mv(answer));
    } catch (const Error& error) {
      wire::write(context.getResults().initFailure(), error);
      return kj::READY_NOW;
    }
  }

  kj::Promise<void> endReason(EndReasonContext context) override {
    if (std::exchange(connection_.asked, true)) return net::disconnected("one call per connection");
    context.getResults().setReason(
        gate_.sessions_.end_reason(net::sha256(net::as_view(context.getParams().getSecret()))));
    return kj::READY_NOW;
  }

  kj::Promise<void> inquire(InquireContext context) override {
    if (std::exchange(connection_.asked, true)) return net::disconnected("one call per connection");
    const auto request = context.getParams();
    const Fate fate =
        gate_.sessions_.inquire(net::sha256(net::as_view(request.getSecret())), request.getWish());
    auto out = context.getResults().initFate();
    if (fate.kind == Fate::Kind::kEnded) out.setEnded(fate.reason);
    if (fate.kind == Fate::Kind::kParked) out.setParked(fate.reason);
    if (fate.kind == Fate::Kind::kAwake) out.setAwake();
    return kj::READY_NOW;
  }

  kj::Promise<void> sessions(SessionsContext context) override {
    if (std::exchange(connection_.asked, true)) return net::disconnected("one call per connection");
    const auto request = context.getParams();
    try {
      const std::string user = user_with(request.getToken(), kRefusedToken).name;
      Sessions& sessions = gate_.sessions_;
      let_stay(kHandshakeTime);
      kj::Promise<void> ended = request.getEnd().size() == 0
                                    ? kj::READY_NOW
                                    : sessions.end(request.getEnd().cStr(), user,
                                                   "you ended it with `teletensor sessions`");
      return connection_.meeting.wrap(kj::mv(ended)).then([context, user, &sessions]() mutable {
        list(sessions, user, context.getResults());
      });
    } catch (const Error& error) {
      wire::write(context.getResults().initFailure(), error);
      return kj::READY_NOW;
    }
  }

  kj::Promise<void> overview(OverviewContext context) override {
    if (std::exchange(connection_.asked, true)) return net::disconnected("one call per connection");
    try {
      const User user = user_with(context.getParams().getToken(), kRefusedToken);
      let_stay(kHandshakeTime);
      return connection_.meeting.wrap(gate_.sessions_.measure())
          .then([context, user,
                 &sessions = gate_.sessions_](const std::vector<net::DeviceLoad>& loads) mutable {
            auto out = context.getResults();
            const std::vector<net::DeviceLoad> own = sessions.share_of(user, loads);
            auto devices = out.initDevices(own.size());
            for (unsigned i = 0; i < devices.size(); ++i) own[i].write(devices[i]);
            out.setQuotaBytes(sessions.limits_of(user).memory_bytes.value_or(0));
            list(sessions, user.name, out);
          });
    } catch (const Error& error) {
      wire::write(context.getResults().initFailure(), error);
      return kj::READY_NOW;
    }
  }

 private:
  template <class Results>
  static void list(const Sessions& sessions, const std::string& user, Results out) {
    std::vector<SessionView> own = sessions.views();
    std::erase_if(own, [&](const SessionView& view) { return view.user != user; });
    auto list = out.initSessions(own.size());
    for (unsigned i = 0; i < list.size(); ++i) {
      list[i].setId(own[i].id);
      list[i].setAddress(own[i].peer);
      list[i].setSeconds(own[i].age.count());
      list[i].setMemoryBytes(own[i].memory_bytes);
      list[i].setConnected(own[i].state == "connected");
      list[i].setState(own[i].state);
      list[i].setProgress(own[i].progress);
      list[i].setOps(own[i].usage.ops);
      list[i].setSentBytes(own[i].usage.sent_bytes);
      list[i].setReceivedBytes(own[i].usage.received_bytes);
    }
  }

  User user_with(capnp::Data::Reader token, std::string_view refusal) const {
    const Records records = gate_.state_.read();
    const User* const user = records.user_with(net::sha256(net::as_view(token)));
    if (user != nullptr && !has_passed(user->expires_at)) return *user;
    spdlog::warn("refused {}: unknown, revoked or expired token", connection_.peer);
    throw Error(ErrorKind::kValue, refusal,
                ": it is wrong or was revoked, or has expired; ask its operator for a new link");
  }

  void let_stay(std::chrono::milliseconds time) {
    connection_.stay = time;
    gate_.pending_.remove(&connection_);
  }

  kj::Promise<void> admit(const std::string& token_hash, wire::Admission::Builder admission,
                          bool can_wake) {
    const Records records = gate_.state_.read();
    const User* const user = records.user_with(token_hash);
    if (user == nullptr) {
      spdlog::warn("refused {}: unknown or revoked token", connection_.peer);
      admission.setUnknownToken();
      return kj::READY_NOW;
    }
    if (has_passed(user->expires_at)) {
      spdlog::warn("refused {}: the invitation of {} has expired", connection_.peer, user->name);
      admission.setExpired();
      return kj::READY_NOW;
    }
    let_stay(kTicketTime);
    return gate_.sessions_.open(records, *user, token_hash, connection_.peer, can_wake)
        .then(
            [admission, server_pin = gate_.key_.pin()](const Ticket& ticket) mutable {
              auto out = admission.initTicket();
              out.setServerName(ticket.server_name);
              out.setSecret(net::as_data(ticket.secret));
              out.setPin(net::as_data(ticket.pin));
              out.setServerPin(net::as_data(server_pin));
            },
            [admission](kj::Exception&& error) mutable {
              admission.setUnavailable(error.getDescription());
            });
  }

  Gate& gate_;
  PendingConnection& connection_;
};

Gate::Gate(net::EventLoop& loop, const StateFolder& state, Sessions& sessions,
           const CertificateFiles& certificate)
    : loop_(loop), state_(state), sessions_(sessions), key_(state.key()) {
  if (!certificate.chain.empty()) certificate_.emplace(certificate);
}

void Gate::accept(Descriptor socket, const net::Endpoint& peer) {
  // The oldest makes way, so that idle sockets can't keep a real client out.
  if (pending_.size() == kMaxPending) {
    pending_.front()->evicted.raise();
    pending_.pop_front();
  }
  net::tune_tcp_socket(socket);
  auto own = kj::heap<PendingConnection>();
  PendingConnection& connection = *own;
  connection.peer = concat(peer);
  connection.socket = kj::heap<net::Socket>(loop_, std::move(socket));
  pending_.push_back(&connection);
  auto deadline = loop_.after(kHandshakeTime).then([this, &connection] {
    return loop_.after(connection.stay);
  });
  tasks_.add(
      read_hello(connection)
          .exclusiveJoin(kj::mv(deadline))
          .exclusiveJoin(connection.evicted.next())
          .attach(kj::defer([this, &connection] { pending_.remove(&connection); }), kj::mv(own)));
}

kj::Promise<void> Gate::read_hello(PendingConnection& connection) {
  const std::size_t missing = net::missing_hello_bytes(connection.hello);
  if (missing == 0) return route(connection);
  return connection.socket->readable().then([this, &connection, missing]() -> kj::Promise<void> {
    std::string more(missing, '\0');
    const ssize_t count = ::recv(connection.socket->number(), more.data(), more.size(), 0);
    if (count == 0 || (count < 0 && !net::would_block(errno))) return kj::READY_NOW;
    if (count > 0) connection.hello.append(more, 0, count);
    return read_hello(connection);
  });
}

kj::Promise<void> Gate::route(PendingConnection& connection) {
  const std::string name(net::server_name_in(connection.hello));
  if (sessions_.hand_over(name, connection.socket->number(), connection.hello))
    return kj::READY_NOW;
  const bool certified = name == wire::CERTIFIED_NAME.get().cStr();
  auto stream = kj::heap<net::TlsStream>(kj::mv(connection.socket),
                                         certified && certificate_ ? certificate_->tls() : tls_);
  stream->limit_input(kMaxVisitBytes);
  auto handshake = stream->accept(std::move(connection.hello));
  return handshake.then([this, &connection, stream = kj::mv(stream)]() mutable {
    return connection.rpc
        .emplace(kj::mv(stream), kMaxMessageBytes, kj::heap<Server>(*this, connection))
        .closed();
  });
}

}  // namespace teletensor::server
