// SettingTexts holds a server's settings as the operator has typed them: in flags, in the
// environment and in the config file. The texts are kept, so that they can be printed and passed on
// to workers.
#pragma once

#include <map>

#include "server/settings/server_settings.h"

namespace teletensor::server {

struct ConfigFile {
  std::filesystem::path path;
  bool required = false;
};

struct SettingTexts {
  // These, then the environment's for those that are unset, and then the file's. It checks them
  // all, and says where a wrong one came from.
  SettingTexts over(const ConfigFile& file) const;
  // Names the flag of one that is wrong.
  ServerSettings parse() const;

  // It is empty if the setting is unset.
  std::string get(const std::string& key) const;
  // The arguments that start a worker, which may read neither the server's folder nor its key.
  std::vector<std::string> worker_arguments(const std::filesystem::path& state_folder) const;
  // Those that are set, as a config file.
  std::string to_toml() const;

  std::map<std::string, std::optional<std::string>> typed;  // By key.
};

}  // namespace teletensor::server
