#include "shared/net/endpoint.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>

#include "shared/base/error.h"

namespace teletensor::net {
namespace {

bool is_host_name(std::string_view text) {
  return text.size() <= 253 && std::ranges::all_of(text, [](unsigned char c) {
           return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_';
         });
}

bool is_ipv6(std::string_view text) {
  const std::size_t zone = text.find('%');
  in6_addr address{};
  if (text.find('\0') != std::string_view::npos) return false;
  return inet_pton(AF_INET6, std::string(text.substr(0, zone)).c_str(), &address) == 1 &&
         (zone == std::string_view::npos || is_host_name(text.substr(zone + 1)));
}

}  // namespace

Endpoint Endpoint::parse(std::string_view text, std::uint16_t default_port) {
  const auto refuse = [](std::string_view why) { return Error(ErrorKind::kValue, why); };
  text = strip_pasted(text);
  std::string_view host = text.substr(0, text.find(':'));
  std::string_view rest = text.substr(host.size());
  if (text.starts_with('[')) {
    const std::size_t close = text.find(']');
    if (close == std::string_view::npos) throw refuse("the IPv6 address lacks its ']'");
    host = text.substr(1, close - 1);
    rest = text.substr(close + 1);
    if (!is_ipv6(host)) throw refuse("what is in brackets is not an IPv6 address");
  } else if (std::ranges::count(text, ':') > 1) {
    throw refuse("an IPv6 address needs brackets, as in [::1]:7447");
  } else if (host.empty()) {
    throw refuse("the host is missing");
  } else if (!is_host_name(host)) {
    throw refuse("the host is not a name or an IP address");
  }
  if (rest.empty()) return {lowercase(host), default_port};
  const auto port = rest.starts_with(':') ? parse_number(rest.substr(1)) : std::nullopt;
  if (!port || *port > 65535) throw refuse("the port is not a number from 0 to 65535");
  return {lowercase(host), static_cast<std::uint16_t>(*port)};
}

bool Endpoint::is_wildcard() const { return host.find_first_not_of("0.:") == std::string::npos; }

std::ostream& operator<<(std::ostream& out, const Endpoint& endpoint) {
  const bool ipv6 = endpoint.host.find(':') != std::string::npos;
  return out << (ipv6 ? "[" + endpoint.host + "]" : endpoint.host) << ':'
             << std::to_string(endpoint.port);
}

}  // namespace teletensor::net
