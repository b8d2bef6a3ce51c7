#include "server/worker/client_listener.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kHandshakeTime = 10s;
constexpr std::size_t kMaxPending = 8;
constexpr std::uint64_t kMaxPendingBytes = std::uint64_t{64} << 10;
constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;

}  // namespace

ClientListener::ClientListener(
    net::EventLoop& loop, const net::PrivateKey& key,
    std::function<capnp::Capability::Client(const std::weak_ptr<Connection>&)> entrance,
    std::function<void()> on_loss)
    : loop_(loop), tls_(key), entrance_(std::move(entrance)), on_loss_(std::move(on_loss)) {}

void ClientListener::accept(Descriptor socket, std::string already_read) {
  // The oldest makes way, so that idle sockets can't keep the client from coming back.
  if (pending_.size() == kMaxPending) {
    pending_.front()->dismissed.raise();
    pending_.pop_front();
  }
  auto stream =
      kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop_, std::move(socket)), tls_, traffic_);
  stream->limit_input(kMaxPendingBytes);
  auto own = std::make_shared<Connection>();
  Connection& connection = *pending_.emplace_back(own.get());
  auto handshake = stream->accept(std::move(already_read));
  auto served = handshake.then(
      [this, &connection, weak = std::weak_ptr(own), stream = kj::mv(stream)]() mutable {
        return connection.rpc.emplace(kj::mv(stream), kMaxMessageBytes, entrance_(weak)).closed();
      });
  auto deadline = loop_.after(kHandshakeTime).then([this, &connection]() -> kj::Promise<void> {
    return client_ == &connection ? kj::Promise<void>(kj::NEVER_DONE) : kj::READY_NOW;
  });
  auto leave = kj::defer([this, &connection] {
    pending_.remove(&connection);
    if (client_ != &connection) return;
    client_ = nullptr;
    on_loss_();
  });
  tasks_.add(served.exclusiveJoin(kj::mv(deadline))
                 .exclusiveJoin(connection.dismissed.next())
                 .attach(kj::mv(leave), std::move(own)));
}

void ClientListener::admit(Connection& connection) {
  if (client_ != nullptr && client_ != &connection) client_->dismissed.raise();
  client_ = &connection;
  pending_.remove(&connection);
  if (connection.rpc)
    connection.rpc->stream().limit_input(std::numeric_limits<std::uint64_t>::max());
}

}  // namespace teletensor::server
