// A worker is the process that serves one session. It starts as a spare, loads its backend, and
// waits for the supervisor to give it a session and then the client's socket. It exits when the
// session ends, which returns all of its memory.
#pragma once

#include "server/worker/sandbox.h"

namespace teletensor::server {

// Where the supervisor puts the worker's end of their channel.
inline constexpr int kWorkerChannelDescriptor = 3;

[[noreturn]] void run_worker(const BackendOptions& options, Isolation isolation,
                             const std::vector<std::filesystem::path>& secrets);

}  // namespace teletensor::server
