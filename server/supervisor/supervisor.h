// The supervisor holds the server's key, users and port, and starts a worker for each session. It
// never loads a backend or parses an op, so nothing that a session does can take it down.
#pragma once

#include <optional>

#include "server/cluster/allowlist.h"
#include "server/supervisor/state_folder.h"

namespace teletensor::server {

struct ServeOptions {
  net::Endpoint listen;
  std::optional<net::Endpoint> advertise;     // Port 0 stands for the port that is listened on.
  std::optional<net::Endpoint> peer_address;  // Likewise.
  // Is asked before each dial, so that the operator can change it without a restart.
  std::function<Allowlist()> peers;
  std::vector<std::string> worker_arguments;
  std::uint64_t memory_limit_bytes = 0;
  bool stop_at_end_of_input = false;
};

// Returns after SIGTERM, SIGINT or SIGHUP, when every worker is gone.
void serve(const StateFolder& state, const ServeOptions& options);

}  // namespace teletensor::server
