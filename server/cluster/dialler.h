// The Dialler makes the supervisor's connections to other servers, on its workers' behalf.
#pragma once

#include <functional>

#include "server/cluster/allowlist.h"

namespace teletensor::server {

class Dialler {
 public:
  // If `peers` throws, its last list stays in force.
  Dialler(net::EventLoop& loop, net::Endpoint own_address, std::function<Allowlist()> peers);

  const net::Endpoint& own_address() const { return own_address_; }

  // A failure's description completes a sentence that starts with the peer's name.
  kj::Promise<Descriptor> dial(const std::string& address);

 private:
  kj::Promise<Descriptor> connect_to_any(const std::vector<net::Address>& addresses);
  kj::Exception unreachable(const kj::Exception& cause) const;
  kj::Exception not_allowed(const net::Endpoint& peer) const;

  net::EventLoop& loop_;
  net::Endpoint own_address_;
  std::function<Allowlist()> peers_;
  Allowlist allowed_;
};

}  // namespace teletensor::server
