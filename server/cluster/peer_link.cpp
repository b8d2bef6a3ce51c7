#include "server/cluster/peer_link.h"

#include <algorithm>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using collective::Header;

constexpr auto kHeartbeatInterval = 1s;
constexpr std::chrono::milliseconds kLongestPause = 250ms;
// Longer than a supervisor takes to give up, so that its reason is the one that is heard.
constexpr auto kAttemptTime = 9s;
// Small, so that ciphertext is still in the processor's cache when the kernel copies it.
constexpr std::size_t kFullBytes = collective::kMaxPayloadBytes;

}  // namespace

PeerLink::PeerLink(PeerNetwork& network, Listener& listener, const collective::Roster& roster,
                   const collective::Entry& peer)
    : network_(network),
      listener_(listener),
      roster_(roster),
      peer_(peer),
      silence_limit_(std::clamp<std::chrono::milliseconds>(roster.timeout, 3s, 10s)) {
  tasks_.add(dial(1ms));
}

// Tries until the other worker has heard of the group, or `tick` gives up.
kj::Promise<void> PeerLink::dial(std::chrono::milliseconds pause) {
  auto attempt = network_.dial(peer_).then([this](PeerNetwork::Dialled answer) {
    if (!answer.refusal.empty()) lose(answer.refusal);
    return answer.socket ? shake_hands(std::move(answer.socket)) : kj::Promise<bool>(false);
  });
  return network_.loop()
      .within(kAttemptTime, kj::mv(attempt))
      .catch_([](kj::Exception&&) { return false; })
      .then([this, pause](bool connected) -> kj::Promise<void> {
        if (connected || lost_) return kj::READY_NOW;
        return network_.loop().after(pause).then(
            [this, pause] { return dial(std::min(2 * pause, kLongestPause)); });
      });
}

kj::Promise<bool> PeerLink::shake_hands(Descriptor socket) {
  struct Attempt {
    kj::Own<net::TlsStream> stream;
    char answer = kNotYet;
  };
  auto own = kj::heap<Attempt>();
  Attempt& attempt = *own;
  attempt.stream = kj::heap<net::TlsStream>(
      kj::heap<net::Socket>(network_.loop(), std::move(socket)), network_.tls());
  return attempt.stream->connect(peer_.server_name)
      .then([this, &attempt]() -> kj::Promise<void> {
        if (attempt.stream->peer_pin() != peer_.pin) {
          lose(
              "is not at that address: its session has ended, or another server is there; check "
              "its server's peer_address");
          return net::disconnected("wrong key");
        }
        attempt.stream->queue(roster_.key);
        return attempt.stream->flush().then(
            [&attempt] { return attempt.stream->read(&attempt.answer, 1); });
      })
      .then([this, &attempt] {
        timer_.restart();
        if (attempt.answer == kWelcome) open(dialled_, kj::mv(attempt.stream));
        return attempt.answer == kWelcome;
      })
      .attach(kj::mv(own));
}

void PeerLink::adopt(kj::Own<net::TlsStream> stream) {
  accepted_.backlog.insert(0, 1, kWelcome);
  open(accepted_, kj::mv(stream));
}

void PeerLink::open(Connection& connection, kj::Own<net::TlsStream> stream) {
  connection.stream = kj::mv(stream);
  queue(connection, std::exchange(connection.backlog, {}));
  tasks_.add(kj::evalNow([&] { return read(connection); }).catch_([this](kj::Exception&& error) {
    lose(concat("has dropped its link (", error.getDescription().cStr(),
                "), so its program, its session or its server has ended"));
  }));
  listener_.on_change();
}

kj::Promise<void> PeerLink::read(Connection& connection) {
  static_assert(sizeof(Prefix) == 24);
  return connection.stream->read(&connection.prefix, sizeof(Prefix))
      .then([&connection]() -> kj::Promise<void> {
        const std::uint64_t size = connection.prefix.size_bytes;
        if (size > collective::kMaxPayloadBytes) return net::disconnected("a frame is too large");
        if (connection.payload.size() < size) connection.payload.resize(size);
        return connection.stream->read(connection.payload.data(), size);
      })
      .then([this, &connection] {
        const auto& [header, size] = connection.prefix;
        if (header.kind != Header::Kind::kHeartbeat)
          listener_.on_frame(*this, header, {connection.payload.data(), size});
        return read(connection);
      });
}

void PeerLink::queue(Connection& connection, std::string_view bytes) {
  if (connection.broken) return;
  if (!connection.stream) {
    connection.backlog += bytes;
    return;
  }
  // It fails only once the connection has, and the reader reports that.
  connection.broken =
      kj::runCatchingExceptions([&] { connection.stream->queue(bytes); }) != nullptr;
}

void PeerLink::send(const Header& header, std::string_view payload) {
  const Prefix prefix{header, payload.size()};
  for (Connection* const connection : {&dialled_, &accepted_}) {
    queue(*connection, {reinterpret_cast<const char*>(&prefix), sizeof prefix});
    queue(*connection, payload);
    // The failure may be that this worker can't dial.
    if (header.kind != Header::Kind::kFailure) break;
  }
}

bool PeerLink::has_room() const {
  const bool room = dialled_.stream && dialled_.stream->queued_bytes() < kFullBytes;
  was_full_ |= !room;
  return room;
}

void PeerLink::flush() {
  flush(dialled_);
  flush(accepted_);
}

void PeerLink::flush(Connection& connection) {
  if (!connection.stream || connection.flushing || connection.broken ||
      connection.stream->queued_bytes() == 0) {
    return;
  }
  connection.flushing = true;
  tasks_.add(connection.stream->flush().then(
      [this, &connection] {
        connection.flushing = false;
        if (std::exchange(was_full_, false) || connection.stream->queued_bytes() > 0)
          listener_.on_change();
      },
      // The reader reports it, after whatever the other end has said last.
      [&connection](kj::Exception&&) { connection.broken = true; }));
}

void PeerLink::tick(std::chrono::milliseconds elapsed) {
  since_heartbeat_ += elapsed;
  if (dialled_.stream && since_heartbeat_ >= kHeartbeatInterval) {
    since_heartbeat_ = {};
    send({}, {});
    flush();
  }
  timer_.tick(elapsed, accepted_.stream ? accepted_.stream->traffic().received_bytes.load() : 0);
  age_ += elapsed;
  // Until it is up, a supervisor's own limits apply first, since it can say more.
  if (timer_.silence() >=
      (is_up() ? silence_limit_
               : std::max<std::chrono::milliseconds>(silence_limit_, kAttemptTime))) {
    lose(concat("has been silent for ", format_duration(timer_.silence()),
                "; check its server, and the network between the servers"));
  } else if (!is_up() &&
             age_ >= std::max<std::chrono::milliseconds>(roster_.timeout, kAttemptTime)) {
    lose(concat("did not join the group within ", format_duration(age_)));
  }
}

void PeerLink::lose(std::string_view how) {
  if (!std::exchange(lost_, true)) listener_.on_loss(*this, how);
}

}  // namespace teletensor::server
