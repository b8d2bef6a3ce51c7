// `teletensor doctor` on a server's machine.
#pragma once

#include "server/cli/serve_settings.h"

namespace teletensor::server {

// Prints a line for each check: the peers, the certificate, the devices and the isolation. Returns
// whether all have passed.
bool doctor(const ServeSettings& settings, const StateFolder& state);

}  // namespace teletensor::server
