#include "shared/net/link.h"

#include <algorithm>
#include <array>

#include "shared/base/error.h"

namespace teletensor::net {
namespace {

constexpr std::string_view kScheme = "teletensor://";

constexpr std::string_view kCertified = "ca";

constexpr auto kEscapes = std::to_array<std::pair<std::string_view, char>>(
    {{"%23", '#'}, {"%40", '@'}, {"%3a", ':'}, {"%2f", '/'}, {"%5b", '['}, {"%5d", ']'}});

// A link that was copied out of a sentence may have brought some of that along.
std::string_view without_punctuation(std::string_view text) {
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    text = strip_pasted(text);
    text.remove_prefix(std::min(text.find_first_not_of("([*"), text.size()));
    text = text.substr(0, text.find_last_not_of(".,;:!?)]*/") + 1);
  }
  return text;
}

template <class... Parts>
Error malformed(const Parts&... why) {
  return Error(ErrorKind::kBadLink, "malformed link: ", why...,
               ". A link looks like teletensor://TOKEN@HOST:PORT#PIN; copy the whole line that "
               "`teletensor invite NAME` prints, and quote it in a shell");
}

std::string parse_hex_part(std::string_view hex, std::size_t size_bytes, std::string_view name) {
  if (hex.size() != 2 * size_bytes) {
    throw malformed("the ", name, " has ", hex.size(), " characters, not ", 2 * size_bytes);
  }
  auto bytes = from_hex(hex);
  if (!bytes) throw malformed("the ", name, " has a character other than 0-9 and a-f");
  return *bytes;
}

}  // namespace

Link Link::parse(std::string_view text) {
  std::string typed = lowercase(without_punctuation(text));
  // A browser or a chat program may have escaped these. A '%' within brackets names an IPv6 zone.
  for (const auto& [escaped, plain] : kEscapes) {
    for (std::size_t at = 0; (at = typed.find(escaped, at)) != std::string::npos; ++at) {
      const std::size_t bracket = typed.find_last_of("[]", at);
      const bool is_zone = bracket != std::string::npos && typed[bracket] == '[' && plain != ']';
      if (!is_zone) typed.replace(at, escaped.size(), 1, plain);
    }
  }
  // Terminals and mail wrap long lines.
  std::erase_if(typed, [](unsigned char c) { return std::isspace(c) != 0; });
  if (typed.empty()) throw malformed("it is empty");
  if (!typed.starts_with(kScheme)) throw malformed("it does not start with ", kScheme);
  const std::string_view rest = std::string_view(typed).substr(kScheme.size());
  const std::size_t at = rest.find('@');
  if (at == std::string_view::npos) throw malformed("it has no token before an '@'");
  const std::size_t hash = rest.find('#', at);
  if (hash == std::string_view::npos) throw malformed("it has no pin after a '#'");

  Link link;
  link.token = parse_hex_part(rest.substr(0, at), kTokenBytes, "token");
  if (rest.substr(hash + 1) != kCertified)
    link.pin = parse_hex_part(rest.substr(hash + 1), kPinBytes, "pin");
  std::string_view address = rest.substr(at + 1, hash - at - 1);
  if (address.ends_with('/')) address.remove_suffix(1);
  try {
    link.endpoint = Endpoint::parse(address);
  } catch (const Error& error) {
    throw malformed(error.what());
  }
  if (link.endpoint.port == 0) throw malformed("its port is 0");
  return link;
}

std::string Link::reveal() const {
  return concat(kScheme, to_hex(token), "@", endpoint, "#",
                is_certified() ? std::string(kCertified) : to_hex(pin));
}

}  // namespace teletensor::net
