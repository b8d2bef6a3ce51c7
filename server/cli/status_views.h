// These print a server's status for people to read.
#pragma once

#include "server/supervisor/state_folder.h"

namespace teletensor::server {

// Both return whether a server is running.
bool print_status(const StateFolder& state, bool as_json);
// On a terminal it redraws until it is interrupted. Elsewhere it prints once.
bool run_top(const StateFolder& state);

}  // namespace teletensor::server
