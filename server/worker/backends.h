// These are the backends that a worker can give its session. They are loaded ahead of need, since
// the client says which it wants only when it attaches.
#pragma once

#include "shared/backends/plugin.h"

namespace teletensor::server {

// The first steps of a worker, which come before its sandbox and while it has one thread. They load
// the plugins for those devices, and return what these need. One that can't be loaded is left for
// Backends to report.
SandboxNeeds load_plugins(const std::vector<DeviceName>& devices, const OpLibraries& op_libraries,
                          const std::filesystem::path& kernel_folder);

// Has the plugins for those devices open now the libraries that they would open later.
void load_late_libraries(const std::vector<DeviceName>& devices);

class Backends {
 public:
  // Throws if none can serve the devices.
  explicit Backends(const BackendOptions& options);

  const std::vector<DeviceName>& devices() const { return devices_; }

  // Empty if the server has LibTorch.
  const std::string& why_no_libtorch() const { return why_no_libtorch_; }

  // A backend on some of those devices. Throws if the server lacks it. LibTorch can stand in
  // for the native one.
  std::unique_ptr<Backend> make(bool native, const BackendOptions& options) const;

  // Throws if one that is listed can't be loaded.
  void load_op_libraries(const OpLibraries& wanted) const;
  void use_compiler(GraphCompiler& compiler) const;

  // The plugins' own checks, for `doctor`.
  void run_checks(const ReportFinding& report) const;

 private:
  std::vector<DeviceName> devices_;
  // Each is null unless it can serve the devices.
  Plugin* libtorch_ = nullptr;
  Plugin* native_ = nullptr;
  std::string why_no_libtorch_;
};

}  // namespace teletensor::server
