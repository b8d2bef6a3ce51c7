// These are the commands that an operator runs beside a server, or before its first start. Results
// go to standard output and remarks to standard error.
#pragma once

#include <nlohmann/json.hpp>

#include "server/settings/setting_texts.h"
#include "server/supervisor/state_folder.h"

namespace teletensor::server {

// The flags are the user's limits and devices, and an address in place of the server's own.
void invite(const StateFolder& state, const std::string& name, const SettingTexts& flags,
            const ConfigFile& config, const std::optional<std::string>& expires);
void revoke(const StateFolder& state, const std::string& name, bool deletes_store);
void kick(const StateFolder& state, const std::string& session);
// Returns when the server has stopped.
void drain(const StateFolder& state, const std::string& deadline);

// What `status --json` prints. Its `loads`, if it has them, are rows of text about the devices.
nlohmann::json status_of(const StateFolder& state, bool with_loads = false);

}  // namespace teletensor::server
