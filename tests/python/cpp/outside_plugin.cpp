// A plugin that test_install.py builds against the installed headers alone. Its one device is the
// host's loops, behind a "driver" that must be able to read the file $OUTSIDE_DRIVER_FILE.

#include <fstream>

#include "shared/backends/host/host_backend.h"
#include "shared/backends/plugin.h"

namespace {

using namespace teletensor;

struct OutsidePlugin final : Plugin {
  static std::string driver_file() { return std::getenv("OUTSIDE_DRIVER_FILE"); }

  std::unique_ptr<Backend> make_backend(const BackendOptions& /*options*/) override {
    return std::make_unique<host::HostBackend>();
  }

  DeviceInfo describe_device(std::uint32_t index) override {
    Plugin::describe_device(index);
    return {"an outside card", std::uint64_t{1} << 30};
  }

  std::optional<SandboxNeeds> prepare_worker(
      const std::filesystem::path& /*kernel_folder*/) override {
    return SandboxNeeds{.readable = {driver_file()}};
  }

  void run_checks(const std::string& /*kind*/, const ReportFinding& report) override {
    report(Finding::kOk, "its driver", concat(std::ifstream(driver_file()).rdbuf()));
  }
};

}  // namespace

TELETENSOR_PLUGIN(OutsidePlugin)
