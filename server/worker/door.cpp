#include "server/worker/door.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kHandshakeTime = 10s;
constexpr std::size_t kMaxStrangers = 8;
constexpr std::uint64_t kMaxStrangerBytes = std::uint64_t{64} << 10;
constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;

}  // namespace

Door::Door(net::EventLoop& loop, const net::PrivateKey& key,
           std::function<capnp::Capability::Client(const std::weak_ptr<Visitor>&)> entrance,
           std::function<void()> on_loss)
    : loop_(loop), tls_(key), entrance_(std::move(entrance)), on_loss_(std::move(on_loss)) {}

void Door::accept(Descriptor socket, std::string already_read) {
  // The oldest makes way, so that idle sockets can't keep the client from coming back.
  if (strangers_.size() == kMaxStrangers) {
    strangers_.front()->dismissed.ring();
    strangers_.pop_front();
  }
  auto stream =
      kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop_, std::move(socket)), tls_, traffic_);
  stream->limit_input(kMaxStrangerBytes);
  auto own = std::make_shared<Visitor>();
  Visitor& visitor = *strangers_.emplace_back(own.get());
  auto handshake = stream->accept(std::move(already_read));
  auto served = handshake.then(
      [this, &visitor, weak = std::weak_ptr(own), stream = kj::mv(stream)]() mutable {
        return visitor.rpc.emplace(kj::mv(stream), kMaxMessageBytes, entrance_(weak)).closed();
      });
  auto deadline = loop_.after(kHandshakeTime).then([this, &visitor]() -> kj::Promise<void> {
    return client_ == &visitor ? kj::Promise<void>(kj::NEVER_DONE) : kj::READY_NOW;
  });
  auto leave = kj::defer([this, &visitor] {
    strangers_.remove(&visitor);
    if (client_ != &visitor) return;
    client_ = nullptr;
    on_loss_();
  });
  tasks_.add(served.exclusiveJoin(kj::mv(deadline))
                 .exclusiveJoin(visitor.dismissed.next())
                 .attach(kj::mv(leave), std::move(own)));
}

void Door::admit(Visitor& visitor) {
  if (client_ != nullptr && client_ != &visitor) client_->dismissed.ring();
  client_ = &visitor;
  strangers_.remove(&visitor);
  if (visitor.rpc) visitor.rpc->stream().limit_input(std::numeric_limits<std::uint64_t>::max());
}

}  // namespace teletensor::server
