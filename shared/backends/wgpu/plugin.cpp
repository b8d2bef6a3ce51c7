// The wgpu plugin finds WebGPU's adapters, and says what their drivers need of the sandbox.

#include "shared/backends/plugin.h"

#include <cstdlib>

#include "shared/backends/wgpu/backend.h"
#include "shared/backends/wgpu/runtime/logical_device.h"

namespace teletensor::wgpu {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> paths_in(const char* variable) {
  const char* const value = std::getenv(variable);
  std::istringstream list(value != nullptr ? value : "");
  std::vector<fs::path> paths;
  for (std::string path; std::getline(list, path, ':');) paths.emplace_back(path);
  return paths;
}

// Where Vulkan's loader looks for the files that describe drivers, beside those under /usr.
std::vector<fs::path> driver_lists() {
  std::vector<fs::path> paths = {"/etc/vulkan", "/etc/xdg/vulkan", "/etc/drirc"};
  if (const std::optional<std::string> loader = find_vulkan_loader())
    paths.push_back(fs::path(*loader).parent_path() / "../share/vulkan");
  for (const fs::path& folder : paths_in("XDG_DATA_DIRS")) paths.push_back(folder / "vulkan");
  for (const char* const variable : {"VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "VK_ICD_FILENAMES"})
    std::ranges::copy(paths_in(variable), std::back_inserter(paths));
  return paths;
}

class WgpuPlugin final : public Plugin {
 public:
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override {
    for (const DeviceName& device : options.devices) traits_of(device.index);
    return wgpu::make_backend(options.devices);
  }

  std::uint32_t count_devices() override { return adapters().size(); }

  DeviceInfo describe_device(std::uint32_t index) override {
    const Adapter& adapter = require_adapter(index);
    return {concat(adapter.name, adapter.is_software() ? ", a software adapter" : "")};
  }

  std::string describe_driver() override { return "WebGPU, on " + require_adapter(0).driver; }

  std::optional<SandboxNeeds> prepare_worker(const fs::path& kernel_folder) override {
    if (!kernel_folder.empty()) {
      setenv("MESA_SHADER_CACHE_DIR", kernel_folder.c_str(), 1);
      setenv("__GL_SHADER_DISK_CACHE_PATH", kernel_folder.c_str(), 1);
    } else {
      setenv("MESA_SHADER_CACHE_DISABLE", "true", 1);
    }
    SandboxNeeds needs{.readable = driver_lists(),
                       .listable = {"/dev/dri"},
                       .writable = {"/dev/dxg", "/proc/self/task"},
                       .opens_libraries_late = true};
    // Some builds of Mesa make a nameless file there. A worker with no folder has no client.
    const fs::path scratch = kernel_folder.empty() ? "/dev/shm" : kernel_folder;
    setenv("XDG_RUNTIME_DIR", scratch.c_str(), 1);
    if (kernel_folder.empty()) needs.scratch_folders.push_back(scratch);
    // The other files in /dev/dri drive the screen.
    for (const auto& [folder, start] : {std::pair("/dev/dri", "renderD"), {"/dev", "nvidia"}}) {
      std::error_code ignored;
      for (const fs::path& device : fs::directory_iterator(folder, ignored)) {
        if (device.filename().native().starts_with(start)) needs.writable.push_back(device);
      }
    }
    return needs;
  }

  void run_checks(const std::string& kind, const ReportFinding& report) override {
    for (std::uint32_t index = 0; index < adapters().size(); ++index) {
      const std::string name = concat(kind, ":", index);
      if (adapters()[index].is_software()) {
        report(Finding::kWarning, name,
               "it is a software adapter, and far slower than --devices cpu:1; install your GPU's "
               "Vulkan driver");
      }
      if (!traits_of(index).has_f64)
        report(Finding::kWarning, name, "it refuses arithmetic in float64; use float32");
    }
  }
};

}  // namespace
}  // namespace teletensor::wgpu

TELETENSOR_PLUGIN(teletensor::wgpu::WgpuPlugin)
