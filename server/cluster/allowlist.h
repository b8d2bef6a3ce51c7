// An Allowlist names the other servers that an operator lets this one dial. A client names its
// group's peers, so without this it could have the server connect to anything on the server's
// network.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "shared/net/socket.h"

namespace teletensor::server {

class Allowlist {
 public:
  Allowlist() = default;
  // Each is HOST, HOST:PORT or ADDRESS/BITS. Without a port it allows them all.
  explicit Allowlist(const std::vector<std::string>& entries);

  // By the host's name as it is written, whatever that resolves to.
  bool names(const net::Endpoint& endpoint) const;
  bool covers(const net::Address& address) const;
  bool has_addresses() const { return !networks_.empty(); }

 private:
  // An IPv4 address is mapped into IPv6.
  struct Network {
    std::array<unsigned char, 16> address;
    unsigned bits;
    std::uint16_t port;
  };

  void add(const std::string& entry);

  std::vector<net::Endpoint> names_;
  std::vector<Network> networks_;
};

}  // namespace teletensor::server
