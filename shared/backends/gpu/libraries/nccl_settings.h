#pragma once

#include <cstdlib>

namespace teletensor::gpu {

// For a worker's NCCL or RCCL. The operator's own values stand.
inline void configure_nccl() {
  // It works only within this host, and its sockets have no TLS.
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_RAS_ENABLE", "0", 0);
  // So GPUs that can't reach each other say so as they join, while there is still a way round.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
}

}  // namespace teletensor::gpu
