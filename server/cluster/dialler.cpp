#include "server/cluster/dialler.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include "server/cluster/peer_link.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

// For a lookup, and again for all of a host's addresses.
constexpr std::chrono::milliseconds kDialTime = 4s;

}  // namespace

Dialler::Dialler(net::EventLoop& loop, net::Endpoint own_address, std::function<Allowlist()> peers)
    : loop_(loop),
      own_address_(std::move(own_address)),
      peers_(std::move(peers)),
      allowed_(peers_()) {}

kj::Exception Dialler::unreachable(const kj::Exception& cause) const {
  return net::disconnected(concat(
      kUnreachable, " from the server at ", own_address_, ": ", cause.getDescription().cStr(),
      "; check that its server runs, that its peer_address is right, and that no firewall is "
      "between them"));
}

kj::Exception Dialler::not_allowed(const net::Endpoint& peer) const {
  spdlog::warn("did not dial {}, which is not among the peers", concat(peer));
  return net::disconnected(concat("is not among the peers that the server at ", own_address_,
                                  " may dial; to allow it, that server's config needs the line: "
                                  "peers = [\"",
                                  peer, "\"]"));
}

kj::Promise<Descriptor> Dialler::dial(const std::string& address) {
  net::Endpoint peer;
  try {
    peer = net::Endpoint::parse(address);
  } catch (const Error& error) {
    return net::disconnected(concat("has an address that can't be dialled: ", error.what()));
  }
  try {
    allowed_ = peers_();
  } catch (const Error& error) {
    spdlog::warn("kept the earlier peers: {}", error.what());
  }
  // The name leads to none of this server's sessions, or there would have been no need to dial.
  if (peer == own_address_) {
    return net::disconnected(
        "is not on that server: its session has ended, or its own server has the same "
        "peer_address");
  }
  const bool named = allowed_.names(peer);
  if (!named && !allowed_.has_addresses()) return not_allowed(peer);
  using Addresses = std::vector<net::Address>;
  return loop_.within(kDialTime, net::resolve(loop_, peer))
      .then(
          [this, peer, named](Addresses addresses) -> kj::Promise<Descriptor> {
            std::erase_if(addresses,
                          [&](const auto& one) { return !named && !allowed_.covers(one); });
            if (addresses.empty()) return not_allowed(peer);
            return connect_to_any(addresses);
          },
          [this](kj::Exception&& error) -> kj::Promise<Descriptor> { return unreachable(error); });
}

kj::Promise<Descriptor> Dialler::connect_to_any(const std::vector<net::Address>& addresses) {
  kj::Promise<kj::Own<net::Socket>> connected = net::disconnected("it has no address");
  for (const net::Address& address : addresses) {
    connected = connected.catch_(
        [this, address, limit = kDialTime / std::ssize(addresses)](kj::Exception&&) {
          return loop_.within(limit, net::connect(loop_, address));
        });
  }
  return connected.then(
      [](kj::Own<net::Socket> socket) -> kj::Promise<Descriptor> {
        return Descriptor(fcntl(socket->number(), F_DUPFD_CLOEXEC, 0));
      },
      [this](kj::Exception&& error) -> kj::Promise<Descriptor> { return unreachable(error); });
}

}  // namespace teletensor::server
