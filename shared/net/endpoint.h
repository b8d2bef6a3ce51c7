// An Endpoint is a host and a port, as people write them.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>

namespace teletensor::net {

inline constexpr std::uint16_t kDefaultPort = 7447;

struct Endpoint {
  // "HOST:PORT", "[IPV6]:PORT", or a host alone, which takes `default_port`. The error says what is
  // wrong without quoting the text, which may be part of a link.
  static Endpoint parse(std::string_view text, std::uint16_t default_port = kDefaultPort);

  // Whether the host is 0.0.0.0 or ::, which can be listened on but not dialled.
  bool is_wildcard() const;

  bool operator==(const Endpoint&) const = default;

  std::string host;  // Without brackets.
  std::uint16_t port = 0;
};

std::ostream& operator<<(std::ostream& out, const Endpoint& endpoint);

}  // namespace teletensor::net
