// On a server's machine, `teletensor doctor` checks the peers, the certificate and the devices.
#pragma once

#include "server/settings/setting_texts.h"
#include "server/supervisor/state_folder.h"

namespace teletensor::server {

// Prints a line for each check: the peers, the certificate, the devices and the isolation. Returns
// whether all have passed.
bool doctor(const SettingTexts& texts, const StateFolder& state);

}  // namespace teletensor::server
