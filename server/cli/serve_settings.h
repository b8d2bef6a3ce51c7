// The settings of `teletensor serve`, as flags, the environment and the config file give them.
#pragma once

#include <map>

#include "server/supervisor/supervisor.h"

namespace teletensor::server {

struct ConfigFile {
  std::filesystem::path path;
  bool required = false;
};

struct SettingField {
  std::string flag() const;
  std::string variable() const;

  std::string key;
  std::string form;  // Of its value, for --help.
  std::string help;
  // Throws if the value is wrong.
  std::function<void(const std::string&)> check;
};

const std::vector<SettingField>& setting_fields();

struct ServeSettings {
  // These, then the environment's for those that are unset, and then the file's. It checks them
  // all, and says where a wrong one came from.
  ServeSettings over(const ConfigFile& file) const;
  // Names the flag of one that is wrong.
  void check_flags() const;

  std::string get(const std::string& key, const std::string& otherwise = {}) const;
  ServeOptions options(const StateFolder& state) const;
  Limits limits() const;
  Allowlist allowlist() const;
  std::optional<net::Endpoint> public_address(const std::string& key) const;
  // What no worker may read.
  std::vector<std::filesystem::path> secrets(const StateFolder& state) const;

  // Those that are set, as a config file.
  std::string to_toml() const;

  std::map<std::string, std::optional<std::string>> typed;  // By key.
};

// A shell leaves the tilde of --state=~/folder alone.
std::filesystem::path expand_home(const std::string& path);

}  // namespace teletensor::server
