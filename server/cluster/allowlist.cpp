#include "server/cluster/allowlist.h"

#include <arpa/inet.h>

#include <algorithm>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using Bytes = std::array<unsigned char, 16>;

std::optional<Bytes> parse_address(const std::string& host) {
  Bytes bytes{};
  const std::string mapped = host.find(':') == std::string::npos ? "::ffff:" + host : host;
  return inet_pton(AF_INET6, mapped.c_str(), bytes.data()) == 1 ? std::optional(bytes)
                                                                : std::nullopt;
}

bool share_prefix(const Bytes& a, const Bytes& b, unsigned bits) {
  for (unsigned bit = 0; bit < bits; ++bit) {
    if (((a[bit / 8] ^ b[bit / 8]) & (0x80U >> (bit % 8))) != 0) return false;
  }
  return true;
}

}  // namespace

Allowlist::Allowlist(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    try {
      add(entry);
    } catch (const Error& error) {
      // Something with an @ is likely a link, whose token must stay out of the log.
      const bool secret = entry.find('@') != std::string::npos;
      throw Error(ErrorKind::kValue, secret ? "a link" : "'" + printable(entry) + "'",
                  " is not a peer's address", secret ? "" : concat(": ", error.what()),
                  "; write HOST, HOST:PORT, or a network such as 10.0.0.0/24");
    }
  }
}

void Allowlist::add(const std::string& entry) {
  const std::size_t slash = entry.find('/');
  const std::string host = entry.substr(0, slash);
  const net::Endpoint endpoint =
      parse_address(host) ? net::Endpoint{host} : net::Endpoint::parse(host, 0);
  const std::optional<Bytes> address = parse_address(endpoint.host);
  if (slash == std::string::npos) {
    if (address && endpoint.is_wildcard())
      throw Error(ErrorKind::kValue, "nobody has that one, and 0.0.0.0/0 is how to allow all");
    if (address) {
      networks_.push_back({*address, 128, endpoint.port});
    } else {
      names_.push_back(endpoint);
    }
    return;
  }
  const unsigned width = endpoint.host.find(':') == std::string::npos ? 32 : 128;
  const std::optional<std::uint64_t> bits = parse_number(entry.substr(slash + 1));
  if (!address || !bits || *bits > width)
    throw Error(ErrorKind::kValue, "a network is an IP address, a / and at most ", width, " bits");
  networks_.push_back({*address, unsigned(*bits) + 128 - width, endpoint.port});
}

bool Allowlist::names(const net::Endpoint& endpoint) const {
  return std::ranges::any_of(names_, [&](const net::Endpoint& name) {
    return name.host == endpoint.host && (name.port == 0 || name.port == endpoint.port);
  });
}

bool Allowlist::covers(const net::Address& address) const {
  const net::Endpoint endpoint = address.endpoint();
  const std::optional<Bytes> bytes =
      parse_address(endpoint.host.substr(0, endpoint.host.find('%')));
  return bytes && std::ranges::any_of(networks_, [&](const Network& network) {
           return share_prefix(network.address, *bytes, network.bits) &&
                  (network.port == 0 || network.port == endpoint.port);
         });
}

}  // namespace teletensor::server
