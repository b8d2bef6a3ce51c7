#include "server/cli/serve_settings.h"

#include <fstream>

#include "shared/backends/backend.h"
#include "shared/base/settings.h"

namespace teletensor::server {
namespace {

constexpr std::size_t kMaxFileBytes = std::size_t{1} << 20;
constexpr unsigned kMaxThreads = 1024;

net::Endpoint parse_endpoint(const std::string& text, std::uint16_t default_port) {
  try {
    if (parse_number(strip_pasted(text))) throw Error(ErrorKind::kValue, "the host is missing");
    return net::Endpoint::parse(text, default_port);
  } catch (const Error& error) {
    throw Error(ErrorKind::kValue, error.what(), "; write HOST:PORT");
  }
}

net::Endpoint parse_listen(const std::string& text) {
  return parse_endpoint(text, net::kDefaultPort);
}

net::Endpoint parse_public(const std::string& text) {
  net::Endpoint address = parse_endpoint(text, 0);
  if (!address.is_wildcard()) return address;
  throw Error(ErrorKind::kValue, "nobody can dial ", address.host,
              "; give the name or address by which others reach this machine");
}

Allowlist parse_peers(const std::string& text) { return Allowlist(split_list(text)); }

template <class Parse>
auto parse_flag(std::string_view flag, const std::optional<std::string>& text, const Parse& parse) {
  try {
    return text ? std::optional(parse(*text)) : std::nullopt;
  } catch (const Error& error) {
    throw Error(ErrorKind::kValue, flag, ": ", error.what());
  }
}

std::string read_config(const ConfigFile& file) {
  std::ifstream stream(file.path, std::ios::binary);
  if (!stream && errno == ENOENT && !file.required) return "";
  std::string text(kMaxFileBytes + 1, '\0');
  if (stream) text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  if (!stream.is_open() || stream.bad() || text.size() > kMaxFileBytes) {
    throw Error(ErrorKind::kFile, "can't read the config file ", printable(file.path.native()),
                ": ",
                stream.is_open() && !stream.bad() ? "it is over 1 MiB" : describe_errno(errno),
                "; give --config a TOML file of settings");
  }
  return text;
}

}  // namespace

ServeSettings ServeSettings::over(const ConfigFile& file) const {
  const Settings found(
      read_config(file), printable(file.path.native()),
      {"listen", "advertise", "peer_address", "peers", "devices", "memory", "threads"});
  ServeSettings merged = *this;
  // A value is checked here, where its line is known.
  const auto take = [&](const std::string& key, std::optional<std::string>& value,
                        const auto& parse) {
    if (found.parsed(key, parse) && !value) value = found.text(key);
  };
  take("listen", merged.listen, parse_listen);
  take("advertise", merged.advertise, parse_public);
  take("peer_address", merged.peer_address, parse_public);
  take("peers", merged.peers, parse_peers);
  take("devices", merged.devices, parse_devices);
  take("memory", merged.memory, parse_bytes);
  if (const auto count = found.number("threads", kMaxThreads); !threads) merged.threads = count;
  return merged;
}

Allowlist ServeSettings::allowlist() const {
  return parse_flag("--peers", peers, parse_peers).value_or(Allowlist());
}

std::optional<std::uint64_t> ServeSettings::memory_bytes() const {
  return parse_flag("--memory", memory, parse_bytes);
}

std::optional<net::Endpoint> ServeSettings::advertised() const {
  return parse_flag("--advertise", advertise, parse_public);
}

ServeOptions ServeSettings::options() const {
  parse_flag("--devices", devices, parse_devices);
  return {.listen = parse_flag("--listen", listen, parse_listen)
                        .value_or(net::Endpoint{"127.0.0.1", net::kDefaultPort}),
          .advertise = advertised(),
          .peer_address = parse_flag("--peer-address", peer_address, parse_public),
          .peers = [list = allowlist()] { return list; },
          .worker_arguments = {"worker", "--devices", devices.value_or("auto"), "--threads",
                               concat(threads.value_or(0))},
          .memory_limit_bytes = memory_bytes().value_or(0)};
}

std::string ServeSettings::to_toml() const {
  std::string text;
  for (const auto& [key, value] : {std::pair("listen", listen), std::pair("advertise", advertise),
                                   std::pair("peer_address", peer_address),
                                   std::pair("devices", devices), std::pair("memory", memory)}) {
    if (value) text += concat(key, " = ", toml_quoted(*value), "\n");
  }
  if (threads) text += concat("threads = ", *threads, "\n");
  std::string list;
  for (const std::string& peer : split_list(peers.value_or("")))
    list += (list.empty() ? "" : ", ") + toml_quoted(peer);
  return concat(text, "peers = [", list, "]\n");
}

}  // namespace teletensor::server
