#include "server/cluster/peer_link.h"

#include <algorithm>

#include "shared/base/error.h"
#include "shared/ops/bytes.h"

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
constexpr std::size_t kMaxKeptBytes = std::size_t{32} << 20;
constexpr std::size_t kTellBytes = std::size_t{1} << 20;
// After this much silence it tries a new connection. It gives a server that refuses those as long.
constexpr std::chrono::milliseconds kSuspectTime = 2500ms;
// A worker that has left its group closes its links too, and this one has mostly left by then.
constexpr auto kRedialTime = 150ms;

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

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
    if (!answer.refusal.empty()) heed_refusal(answer.refusal);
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

void PeerLink::heed_refusal(const std::string& refusal) {
  if (!dialled_.has_opened) return lose(refusal);
  const bool has_stopped = refusal.find(describe_errno(ECONNREFUSED)) != std::string::npos &&
                           dialled_.age >= kSuspectTime;
  if (has_stopped || !refusal.starts_with(kUnreachable)) lose_for_good();
}

kj::Promise<bool> PeerLink::shake_hands(Descriptor socket) {
  struct Attempt {
    kj::Own<net::TlsStream> stream;
    char answer = kNotYet;
    std::uint64_t received = 0;
  };
  auto own = kj::heap<Attempt>();
  Attempt& attempt = *own;
  attempt.stream = kj::heap<net::TlsStream>(
      kj::heap<net::Socket>(network_.loop(), std::move(socket)), network_.tls());
  return attempt.stream->connect(peer_.server_name)
      .then([this, &attempt]() -> kj::Promise<void> {
        if (attempt.stream->peer_pin() != peer_.pin) {
          if (dialled_.has_opened) lose_for_good();
          lose(
              "is not at that address: its session has ended, or another server is there; check "
              "its server's peer_address");
          return net::disconnected("wrong key");
        }
        attempt.stream->queue(roster_.key);
        return attempt.stream->flush().then(
            [&attempt] { return attempt.stream->read(&attempt.answer, 1); });
      })
      .then([&attempt]() -> kj::Promise<void> {
        if (attempt.answer != kWelcomeBack) return kj::READY_NOW;
        return attempt.stream->read(&attempt.received, sizeof attempt.received);
      })
      .then([this, &attempt] {
        if (!dialled_.has_opened) timer_.restart();
        const bool is_welcome = attempt.answer == kWelcome || attempt.answer == kWelcomeBack;
        if (is_welcome) send_again(kj::mv(attempt.stream), attempt.received);
        if (!is_welcome && dialled_.has_opened) lose_for_good();
        return is_welcome;
      })
      .attach(kj::mv(own));
}

// The heartbeat goes first, so that the other worker learns at once that this one can resume.
void PeerLink::send_again(kj::Own<net::TlsStream> stream, std::uint64_t received) {
  if (!kept_.can_follow(received))
    return lose("broke the protocol: it has frames that were not sent");
  const bool is_local = stream->own_port() == 0;
  kept_.drop_up_to(received);
  is_dialling_ = false;
  drop_.clear();
  open(dialled_, kj::mv(stream));
  send_heartbeat();
  for (const std::string& frame : kept_.all()) queue(dialled_, frame);
  if (is_local || !can_resume_) stop_keeping_frames();
}

void PeerLink::adopt(kj::Own<net::TlsStream> stream) {
  const bool is_back = accepted_.has_opened;
  open(accepted_, kj::mv(stream));
  queue(accepted_, is_back ? concat(kWelcomeBack, bytes_of(frames_received_)) : concat(kWelcome));
  queue(accepted_, std::exchange(last_words_, {}));
}

void PeerLink::open(Connection& connection, kj::Own<net::TlsStream> stream) {
  connection.tasks = kj::heap<net::Tasks>();
  connection.stream = kj::mv(stream);
  connection.has_opened = true;
  connection.flushing = connection.broken = false;
  connection.age = {};
  connection.tasks->add(
      kj::evalLater([this, &connection] {
        return read(connection);
      }).catch_([this, &connection](kj::Exception&& error) { note_drop(connection, error); }));
  listener_.on_change();
}

void PeerLink::note_drop(Connection& connection, const kj::Exception& error) {
  connection.broken = true;
  if (&connection == &accepted_ && can_resume_) return;  // The other worker mends that one.
  drop_ = error.getDescription().cStr();
  can_resume_ ? redial() : lose_for_good();
}

void PeerLink::redial() {
  if (lost_ || std::exchange(is_dialling_, true)) return;
  dialled_.broken = true;
  dialled_.age = {};
  tasks_.add(network_.loop().after(kRedialTime).then([this] {
    dialled_.tasks = nullptr;
    dialled_.stream = nullptr;
    return dial(kRedialTime);
  }));
}

kj::Promise<void> PeerLink::read(Connection& connection) {
  static_assert(sizeof(Prefix) == 24);
  return connection.stream->read(&connection.prefix, sizeof(Prefix))
      .then([this, &connection]() -> kj::Promise<void> {
        const std::uint64_t size = connection.prefix.size_bytes;
        if (size > collective::kMaxPayloadBytes) {
          lose("broke the protocol: a frame is too large");
          return net::disconnected("a frame is too large");
        }
        if (connection.payload.size() < size) connection.payload.resize(size);
        return connection.stream->read(connection.payload.data(), size);
      })
      .then([this, &connection] {
        take_frame(connection);
        return read(connection);
      });
}

void PeerLink::take_frame(const Connection& connection) {
  const auto& [header, size] = connection.prefix;
  const std::string_view payload(connection.payload.data(), size);
  const bool is_heartbeat = header.kind == Header::Kind::kHeartbeat;
  if (&connection == &accepted_ && !std::exchange(has_heard_, true) &&
      (!is_heartbeat || payload.empty()))
    stop_keeping_frames();
  if (is_heartbeat) return take_heartbeat(header, payload);
  if (&connection == &accepted_) {
    ++frames_received_;
    untold_bytes_ += sizeof(Prefix) + size;
    if (can_resume_ && untold_bytes_ >= kTellBytes) send_heartbeat();
  }
  listener_.on_frame(*this, header, payload);
}

void PeerLink::take_heartbeat(const Header& header, std::string_view payload) {
  if (!can_resume_ || payload.size() < sizeof(std::uint64_t)) return;
  kept_.drop_up_to(ByteReader(payload).get_fixed<std::uint64_t>());
  if (header.tag != 0 && dialled_.age >= kSuspectTime) redial();
  if (std::exchange(was_full_, false)) listener_.on_change();
}

void PeerLink::send_heartbeat() {
  const Header header{.tag = is_up() && timer_.silence() >= kSuspectTime ? 1U : 0U};
  queue(dialled_, bytes_of(Prefix{header, sizeof frames_received_}));
  queue(dialled_, bytes_of(frames_received_));
  untold_bytes_ = 0;
  since_heartbeat_ = {};
}

// Until there is a connection, the kept frames are those that wait for it.
void PeerLink::stop_keeping_frames() {
  can_resume_ = false;
  if (dialled_.has_opened) kept_ = {};
}

void PeerLink::queue(Connection& connection, std::string_view bytes) {
  if (connection.broken || !connection.stream) return;
  // It fails only once the connection has, and the reader reports that.
  connection.broken =
      kj::runCatchingExceptions([&] { connection.stream->queue(bytes); }) != nullptr;
}

void PeerLink::send(const Header& header, std::string_view payload) {
  const Prefix prefix{header, payload.size()};
  if (!dialled_.has_opened || (can_resume_ && !lost_)) kept_.add(bytes_of(prefix), payload);
  queue(dialled_, bytes_of(prefix));
  queue(dialled_, payload);
  // The failure may be that this worker can't dial.
  if (header.kind != Header::Kind::kFailure) return;
  const std::string frame = concat(bytes_of(prefix), payload);
  accepted_.has_opened ? queue(accepted_, frame) : void(last_words_ += frame);
}

bool PeerLink::has_room() const {
  const bool room = dialled_.stream && !dialled_.broken &&
                    dialled_.stream->queued_bytes() < kFullBytes &&
                    kept_.size_bytes() < kMaxKeptBytes;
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
  connection.tasks->add(connection.stream->flush().then(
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
    send_heartbeat();
    flush();
  }
  timer_.tick(elapsed, accepted_.stream ? accepted_.stream->traffic().received_bytes.load() : 0);
  age_ += elapsed;
  dialled_.age += elapsed;
  if (can_resume_ && is_up() && timer_.silence() >= kSuspectTime && dialled_.age >= kSuspectTime)
    redial();
  // Until it is up, a supervisor's own limits apply first, since it can say more.
  if (timer_.silence() >=
      (is_up() ? silence_limit_
               : std::max<std::chrono::milliseconds>(silence_limit_, kAttemptTime))) {
    if (!drop_.empty()) lose_for_good();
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

void PeerLink::lose_for_good() {
  lose(concat("has dropped its link", drop_.empty() ? "" : " (" + drop_ + ")",
              " for good, so its program, its session or its server has ended"));
}

}  // namespace teletensor::server
