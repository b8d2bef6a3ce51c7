// The self-test is what a worker tries in place of a session, for `doctor` and before a server
// takes its first client.
#pragma once

#include "server/worker/backends.h"

namespace teletensor::server {

// Describes the devices, and runs an op with each backend on each of them. That opens a context on
// every GPU, so the process should exit afterwards.
void run_self_test(const Backends& backends, const ReportFinding& report);

}  // namespace teletensor::server
