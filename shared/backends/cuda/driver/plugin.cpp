// The cuda plugin. It needs only NVIDIA's driver, so it is built without the CUDA toolkit and is
// cheap to load on any machine. The backend and NVIDIA's large libraries are in a second plugin,
// cuda-kernels, which this one loads once it is sure of a GPU.

#include "shared/backends/plugin.h"

#include <cstdlib>

#include "shared/backends/cuda/driver/management.h"
#include "shared/backends/gpu/libraries/nccl_settings.h"

namespace teletensor::gpu {
namespace {

namespace fs = std::filesystem;

Plugin& kernels() {
  static Plugin& loaded = load_plugin("cuda-kernels");
  return loaded;
}

class CudaPlugin final : public Plugin {
 public:
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override {
    for (const DeviceName& device : options.devices) require_gpu(device.index);
    return kernels().make_backend(options);
  }

  std::uint32_t count_devices() override {
    const NvidiaDriver* const driver = find_nvidia_driver();
    return driver != nullptr ? driver->gpus.size() : 0;
  }

  DeviceInfo describe_device(std::uint32_t index) override {
    const GpuInfo& gpu = require_gpu(index);
    return {concat(gpu.name, ", sm_", gpu.architecture), gpu.memory_bytes, gpu.architecture};
  }

  std::string describe_driver() override {
    require_gpu(0);
    return "the NVIDIA driver supports CUDA " +
           format_cuda_version(find_nvidia_driver()->cuda_version);
  }

  std::optional<std::uint64_t> free_memory_bytes(std::uint32_t index) override {
    return free_gpu_bytes(require_gpu(index));
  }

  Figures measure_device(std::uint32_t index) override {
    const GpuInfo& gpu = require_gpu(index);
    Figures figures = measure_gpu(gpu);
    figures.insert(gpu.properties.begin(), gpu.properties.end());
    return figures;
  }

  std::optional<SandboxNeeds> prepare_worker(const fs::path& kernel_folder) override {
    configure_nccl();
    // Or cuBLAS may not repeat its results for a client that asks for that.
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
    if (!kernel_folder.empty()) setenv("CUDA_CACHE_PATH", (kernel_folder / "cuda").c_str(), 1);
    if (!load_nvidia_driver()) return std::nullopt;
    // The driver names its threads in /proc, and fails if it can't. The shared memory and the
    // sockets are NCCL's.
    SandboxNeeds needs{.readable = {"/etc/nccl.conf"},
                       .writable = {"/dev/dxg", "/dev/zero", "/proc/self/task"},
                       .scratch_folders = {"/dev/shm"},
                       .opens_sockets = true,
                       .opens_libraries_late = true};
    std::error_code ignored;
    for (const fs::path& device : fs::directory_iterator("/dev", ignored)) {
      if (device.filename().native().starts_with("nvidia")) needs.writable.push_back(device);
    }
    return needs;
  }

  void load_libraries() override { kernels(); }

  void check_gpu(std::uint32_t index) override {
    require_gpu(index);
    kernels().check_gpu(index);
  }

  Gpu& open_gpu(std::uint32_t index) override { return kernels().open_gpu(index); }
};

}  // namespace
}  // namespace teletensor::gpu

TELETENSOR_PLUGIN(teletensor::gpu::CudaPlugin)
