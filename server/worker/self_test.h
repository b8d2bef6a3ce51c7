// What a worker tries in place of a session, for `doctor` and before a server takes its first
// client.
#pragma once

#include "server/worker/backends.h"
#include "shared/base/findings.h"

namespace teletensor::server {

using ReportFinding = std::function<void(Finding, const std::string& subject, const std::string&)>;

// Describes the devices, and runs an op with each backend on each of them. That opens a context on
// every GPU, so the process should exit afterwards.
void run_self_test(const Backends& backends, const ReportFinding& report);

}  // namespace teletensor::server
