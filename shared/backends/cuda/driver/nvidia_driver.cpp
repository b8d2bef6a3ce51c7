#include "shared/backends/cuda/driver/nvidia_driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>

#include "shared/base/error.h"

namespace teletensor::gpu {
namespace {

// From cuda.h.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;
constexpr int kDriverMismatch = 803;
constexpr int kUnknownError = 999;
constexpr int kMajorAttribute = 75;
constexpr int kMinorAttribute = 76;
constexpr int kMemoryPoolsAttribute = 115;
// The attributes that are among PyTorch's device properties.
constexpr auto kProperties = std::to_array<std::pair<const char*, int>>({
    {"max_threads_per_block", 1},
    {"shared_memory_per_block", 8},
    {"warp_size", 10},
    {"clock_rate", 13},
    {"multi_processor_count", 16},
    {"is_integrated", 18},
    {"pci_bus_id", 33},
    {"pci_device_id", 34},
    {"memory_clock_rate", 36},
    {"memory_bus_width", 37},
    {"L2_cache_size", 38},
    {"max_threads_per_multi_processor", 39},
    {"pci_domain_id", 50},
    {"shared_memory_per_multiprocessor", 81},
    {"regs_per_multiprocessor", 82},
    {"is_multi_gpu_board", 84},
    {"shared_memory_per_block_optin", 97},
});

void* library() {
  static void* const kLibrary = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  return kLibrary;
}

template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(nvidia_driver_symbol(name))(arguments...);
}

const char* remedy_for(int status) {
  if (status == kDriverMismatch) return "reboot, if it has just been upgraded";
  if (status == kUnknownError && access("/dev/nvidia-uvm", F_OK) != 0)
    return "/dev/nvidia-uvm is missing, so run `nvidia-modprobe -u -c 0` as root";
  return "see whether nvidia-smi works";
}

void check(int status) {
  if (status == 0) return;
  const char* why = nullptr;
  if (call("cuGetErrorString", status, &why) != 0 || why == nullptr) why = "an unknown error";
  throw Error(ErrorKind::kUnsupported, "the NVIDIA driver doesn't work: ", why, " (", status, "); ",
              remedy_for(status));
}

GpuInfo describe_gpu(int index) {
  int device = 0;
  check(call("cuDeviceGet", &device, index));
  std::array<char, 256> name{};
  check(call("cuDeviceGetName", name.data(), int(name.size() - 1), device));
  GpuInfo gpu{name.data(), std::string(16, '\0')};
  check(call("cuDeviceGetUuid", gpu.identity.data(), device));
  std::size_t memory_bytes = 0;
  check(call("cuDeviceTotalMem_v2", &memory_bytes, device));
  gpu.memory_bytes = memory_bytes;
  for (const int attribute : {kMajorAttribute, kMinorAttribute}) {
    int digits = 0;
    check(call("cuDeviceGetAttribute", &digits, attribute, device));
    gpu.architecture = (10 * gpu.architecture) + digits;
  }
  int pools = 0;
  gpu.has_memory_pools =
      call("cuDeviceGetAttribute", &pools, kMemoryPoolsAttribute, device) == 0 && pools != 0;
  for (const auto& [property, attribute] : kProperties) {
    if (int value = 0; call("cuDeviceGetAttribute", &value, attribute, device) == 0)
      gpu.properties[property] = value;
  }
  return gpu;
}

const NvidiaDriver* ask_driver() {
  if (library() == nullptr) return nullptr;
  const int status = call("cuInit", 0U);
  if (status == kStubLibrary) return nullptr;
  if (status != kNoDevice) check(status);
  NvidiaDriver driver;
  check(call("cuDriverGetVersion", &driver.cuda_version));
  int count = 0;
  if (status != kNoDevice) check(call("cuDeviceGetCount", &count));
  while (std::ssize(driver.gpus) < count) driver.gpus.push_back(describe_gpu(driver.gpus.size()));
  return new NvidiaDriver(std::move(driver));  // A tensor may outlive any static object.
}

}  // namespace

void* nvidia_driver_symbol(const char* name) {
  if (void* const found = dlsym(library(), name)) return found;
  throw Error(ErrorKind::kUnsupported, "the NVIDIA driver is too old: it lacks ", name,
              "; upgrade it");
}

const NvidiaDriver* find_nvidia_driver() {
  static const NvidiaDriver* const kDriver = ask_driver();
  return kDriver;
}

const GpuInfo& require_gpu(std::uint32_t index) {
  const NvidiaDriver* const driver = find_nvidia_driver();
  if (driver == nullptr) {
    throw Error(ErrorKind::kUnsupported,
                "CUDA needs the NVIDIA driver, and there is no working libcuda.so.1 here; install "
                "the driver, or start a container with --gpus");
  }
  const std::size_t count = driver->gpus.size();
  if (index < count) return driver->gpus[index];
  throw Error(ErrorKind::kUnsupported, "there is no cuda:", index, ": the NVIDIA driver finds ",
              describe_count(count, "cuda"), "; ",
              check_first_of({"CUDA_VISIBLE_DEVICES"}, "nvidia-smi"));
}

bool load_nvidia_driver() { return library() != nullptr; }

std::string format_cuda_version(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

}  // namespace teletensor::gpu
