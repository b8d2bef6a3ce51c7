// The supervisor holds the server's key, users and port, and starts a worker for each session. It
// never loads a backend or parses an op, so nothing that a session does can take it down.
#pragma once

#include <optional>

#include "server/cluster/allowlist.h"
#include "server/supervisor/certificate.h"
#include "server/supervisor/state_folder.h"

namespace teletensor::server {

inline constexpr std::uint16_t kMetricsPort = 9447;

struct ServeOptions {
  net::Endpoint listen;
  std::optional<net::Endpoint> advertise;     // Port 0 stands for the port that is listened on.
  std::optional<net::Endpoint> peer_address;  // Likewise.
  // Is asked before each dial, so that the operator can change it without a restart.
  std::function<Allowlist()> peers;
  std::string devices;  // As the operator typed them.
  std::vector<std::string> worker_arguments;
  Limits limits;
  CertificateFiles certificate;
  std::optional<net::Endpoint> metrics;
  std::chrono::seconds drain{};   // After a signal. A second signal cuts it short.
  bool metrics_required = false;  // Otherwise it serves on if their port is taken.
  bool json_log = false;
  bool stop_at_end_of_input = false;
};

// Returns after SIGTERM, SIGINT, SIGHUP or a drain, when every worker is gone.
void serve(const StateFolder& state, const ServeOptions& options);

}  // namespace teletensor::server
