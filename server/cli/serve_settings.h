// The settings of `teletensor serve`, which flags and the config file both give, as they are typed.
#pragma once

#include "server/supervisor/supervisor.h"

namespace teletensor::server {

struct ConfigFile {
  std::filesystem::path path;
  bool required = false;
};

struct ServeSettings {
  // These, and the file's for those that are unset.
  ServeSettings over(const ConfigFile& file) const;

  // These check the values, and name the flag of one that is wrong.
  ServeOptions options() const;
  Allowlist allowlist() const;
  std::optional<std::uint64_t> memory_bytes() const;
  std::optional<net::Endpoint> advertised() const;

  // Those that are set, as a config file.
  std::string to_toml() const;

  std::optional<std::string> listen;
  std::optional<std::string> advertise;
  std::optional<std::string> peer_address;
  std::optional<std::string> peers;  // With commas between.
  std::optional<std::string> devices;
  std::optional<std::string> memory;
  std::optional<unsigned> threads;
};

}  // namespace teletensor::server
