// A GpuWatch checks whether a new process can reach the GPUs. Workers that have opened them can't
// tell: a container that loses its devices, as at a `systemctl daemon-reload`, keeps the files that
// are open. The supervisor loads no driver, so a short-lived child asks.
#pragma once

#include <optional>

#include "server/supervisor/worker_process.h"
#include "shared/backends/backend.h"

namespace teletensor::server {

// Starts the driver once, outside any sandbox. After a boot that creates its device files, which a
// worker could not do. Any failure is left for the worker to report.
void wake_gpu_driver(net::EventLoop& loop, const std::vector<DeviceName>& wanted,
                     std::vector<std::string> worker_arguments);

class GpuWatch {
 public:
  // It does nothing for CPU devices.
  GpuWatch(net::EventLoop& loop, const std::vector<std::string>& devices);

  // What was wrong at the last look.
  const std::optional<std::string>& trouble() const { return trouble_; }

 private:
  kj::Promise<void> watch();

  net::EventLoop& loop_;
  std::string devices_;
  std::optional<std::string> trouble_;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
