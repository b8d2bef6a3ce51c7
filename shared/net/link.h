// A link, teletensor://TOKEN@HOST:PORT#PIN, is all that a user needs to reach a server. The token
// proves who the user is; the pin proves who the server is, so no certificate authority is needed.
// Both are hexadecimal. No error from here quotes any part of a link.
#pragma once

#include <string>
#include <string_view>

#include "shared/net/endpoint.h"

namespace teletensor::net {

inline constexpr std::size_t kTokenBytes = 16;
inline constexpr std::size_t kPinBytes = 32;

struct Link {
  static Link parse(std::string_view text);

  // Holds the token, so it is for the link's user only: never for a log.
  std::string reveal() const;

  // Whether it ends in #ca: an authority's certificate vouches for the server, in place of a pin.
  bool is_certified() const { return pin.empty(); }

  bool operator==(const Link&) const = default;

  std::string token;
  Endpoint endpoint;
  std::string pin;
};

}  // namespace teletensor::net
