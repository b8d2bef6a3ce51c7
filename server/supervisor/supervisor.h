// The supervisor holds the server's key, users and port, and starts a worker for each session. It
// never loads a backend or parses an op, so nothing that a session does can take it down.
#pragma once

#include "server/settings/server_settings.h"
#include "server/supervisor/state_folder.h"

namespace teletensor::server {

// The settings, and what else `teletensor serve` tells the supervisor.
struct ServeOptions : ServerSettings {
  // It is asked before each dial, so that the operator can change `peers` without a restart.
  std::function<Allowlist()> current_peers;
  std::vector<std::string> worker_arguments;
  bool stop_at_end_of_input = false;
};

// Returns after SIGTERM, SIGINT, SIGHUP or a drain, when every worker is gone.
void serve(const StateFolder& state, const ServeOptions& options);

}  // namespace teletensor::server
