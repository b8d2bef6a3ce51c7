// The rocm plugin. It is built without ROCm and is cheap to load on any machine. The backend and
// AMD's libraries are in a second plugin, rocm-kernels, which this one loads once it is sure of the
// driver.

#include "shared/backends/plugin.h"

#include <link.h>

#include "shared/backends/gpu/libraries/nccl_settings.h"
#include "shared/backends/rocm/driver.h"

namespace teletensor::rocm {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNoKernels =
    "this build has no code for AMD's GPUs; build teletensor with ROCm installed, and "
    "-Drocm=enabled";

bool has_kernels() { return TELETENSOR_ROCM_KERNELS || is_in_plugin_path("rocm-kernels"); }

// Any PC with AMD's graphics has the driver, so that alone does not make it a GPU host.
bool is_gpu_host() { return has_driver() && has_kernels(); }

Plugin& kernels() {
  static Plugin& loaded = []() -> Plugin& {
    if (has_driver() && !has_kernels()) throw Error(ErrorKind::kUnsupported, kNoKernels);
    require_driver();
    return load_plugin("rocm-kernels");
  }();
  return loaded;
}

// Streams and addresses pass between PyTorch and the kernels' plugin.
void require_one_runtime() {
  std::vector<std::string> found;
  const auto note = [](dl_phdr_info* library, std::size_t, void* into) {
    if (fs::path(library->dlpi_name).filename().native().starts_with("libamdhip64.so"))
      static_cast<std::vector<std::string>*>(into)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &found);
  if (found.size() < 2) return;
  throw Error(ErrorKind::kUnsupported, "PyTorch and teletensor use different copies of HIP, ",
              printable(found[0]), " and ", printable(found[1]),
              "; build teletensor with the ROCm that this PyTorch was built for");
}

class RocmPlugin final : public Plugin {
 public:
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override {
    return kernels().make_backend(options);
  }

  std::uint32_t count_devices() override { return is_gpu_host() ? kernels().count_devices() : 0; }
  DeviceInfo describe_device(std::uint32_t index) override {
    return kernels().describe_device(index);
  }
  std::string describe_driver() override { return kernels().describe_driver(); }

  Figures measure_device(std::uint32_t index) override {
    Figures figures = kernels().measure_device(index);
    add_memory(figures);
    add_activity(figures);
    return figures;
  }

  std::optional<std::uint64_t> free_memory_bytes(std::uint32_t index) override {
    Figures known = kernels().measure_device(index);
    add_memory(known);
    if (!known.contains("device_memory_total") || !known.contains("device_memory_used")) return {};
    return known.at("device_memory_total") - known.at("device_memory_used");
  }

  std::optional<SandboxNeeds> prepare_worker(const fs::path& kernel_folder) override {
    if (!is_gpu_host()) return std::nullopt;
    gpu::configure_nccl();
    setenv("ROCFFT_RTC_PROCESS", "0", 0);  // A worker can't start its helper.
    // HIP, rocFFT and MIOpen compile kernels as they go, by way of files.
    for (const char* const name :
         {"TMPDIR", "AMD_COMGR_CACHE_DIR", "MIOPEN_CUSTOM_CACHE_DIR", "MIOPEN_USER_DB_PATH"}) {
      if (!kernel_folder.empty()) setenv(name, kernel_folder.c_str(), 1);
    }
    const char* const home = std::getenv("ROCM_PATH");
    // The shared memory and the sockets are RCCL's.
    return SandboxNeeds{
        .readable = {home != nullptr ? home : "/opt/rocm", "/opt/amdgpu", "/etc/rccl.conf"},
        .listable = {"/dev/dri"},
        .writable = device_files(),
        .scratch_folders = {"/dev/shm"},
        .opens_sockets = true,
        .opens_libraries_late = true,
        .needs_kernel_folder = true};
  }

  // The driver's files are tried later, since the sandbox may take away the right to open them.
  void load_libraries() override { load_plugin("rocm-kernels"); }

  void run_checks(const std::string& kind, const ReportFinding& report) override {
    if (kind == "cpu" && has_driver() && !has_kernels())
      report(Finding::kWarning, "AMD's GPUs", concat("their driver is here, but ", kNoKernels));
  }

  void check_gpu(std::uint32_t index) override {
    kernels().check_gpu(index);
    require_one_runtime();
  }

  Gpu& open_gpu(std::uint32_t index) override { return kernels().open_gpu(index); }
};

}  // namespace
}  // namespace teletensor::rocm

TELETENSOR_PLUGIN(teletensor::rocm::RocmPlugin)
