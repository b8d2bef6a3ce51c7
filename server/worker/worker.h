// A worker is the process that serves one session. It starts as a spare, loads its backend, and
// waits for the supervisor to give it a session and then the client's socket. It exits when the
// session ends, which returns all of its memory.
#pragma once

#include "server/settings/server_settings.h"

namespace teletensor::server {

// Where the supervisor puts the worker's end of their channel.
inline constexpr int kWorkerChannelDescriptor = 3;

// Where, within its own folder, a worker finds its user's compiled kernels once it has a session.
inline constexpr const char* kKernelFolder = "kernels";

[[noreturn]] void run_worker(const ServerSettings& settings, const SandboxPaths& paths);

// In place of a worker, and with no sandbox: starts the GPU driver, looks for those devices, sends
// one finding and exits.
[[noreturn]] void run_gpu_probe(const std::vector<DeviceName>& devices);

}  // namespace teletensor::server
