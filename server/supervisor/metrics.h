// These describe the server to those who watch it: as JSON for the operator's commands, and over
// HTTP for Prometheus and health checks.
#pragma once

#include <nlohmann/json.hpp>

#include "server/supervisor/gpu_watch.h"
#include "server/supervisor/sessions.h"

namespace teletensor::server {

nlohmann::json describe_sessions(const Sessions& sessions);
// Those that have no worker.
nlohmann::json describe_parked(const Sessions& sessions);

// Answers GET /metrics and GET /health for as long as the promise lasts.
kj::Promise<void> serve_metrics(net::EventLoop& loop, Descriptor listener, const Sessions& sessions,
                                const GpuWatch& gpus);

}  // namespace teletensor::server
