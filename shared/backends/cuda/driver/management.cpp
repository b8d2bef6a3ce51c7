#include "shared/backends/cuda/driver/management.h"

#include <dlfcn.h>

#include "shared/base/text.h"

namespace teletensor::gpu {
namespace {

// From nvml.h.
struct Memory {
  unsigned long long total, free, used;
};

struct Utilization {
  unsigned gpu, memory;
};

constexpr int kDieSensor = 0;
constexpr int kSmClock = 1;

template <class... Arguments>
bool succeeds(const char* name, Arguments... arguments) {
  static void* const kLibrary = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* const function = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

// NVML numbers the GPUs in its own way, so it is given the UUID.
template <class Answer, class... Arguments>
std::optional<Answer> ask(const char* function, const GpuInfo& gpu, Arguments... arguments) {
  static const bool kStarted = succeeds("nvmlInit_v2");
  std::string name = to_hex(gpu.identity);
  for (const std::size_t place : {20, 16, 12, 8}) name.insert(place, "-");
  name.insert(0, "GPU-");
  void* device = nullptr;
  Answer answer{};
  if (kStarted && succeeds("nvmlDeviceGetHandleByUUID", name.c_str(), &device) &&
      succeeds(function, device, arguments..., &answer))
    return answer;
  return std::nullopt;
}

}  // namespace

std::optional<std::uint64_t> free_gpu_bytes(const GpuInfo& gpu) {
  const auto memory = ask<Memory>("nvmlDeviceGetMemoryInfo", gpu);
  return memory ? std::optional<std::uint64_t>(memory->free) : std::nullopt;
}

Figures measure_gpu(const GpuInfo& gpu) {
  Figures figures;
  if (const auto memory = ask<Memory>("nvmlDeviceGetMemoryInfo", gpu)) {
    figures["device_memory_used"] = std::int64_t(memory->used);
    figures["device_memory_total"] = std::int64_t(memory->total);
  }
  if (const auto busy = ask<Utilization>("nvmlDeviceGetUtilizationRates", gpu)) {
    figures["utilization"] = busy->gpu;
    figures["memory_usage"] = busy->memory;
  }
  if (const auto celsius = ask<unsigned>("nvmlDeviceGetTemperature", gpu, kDieSensor))
    figures["temperature"] = *celsius;
  if (const auto milliwatts = ask<unsigned>("nvmlDeviceGetPowerUsage", gpu))
    figures["power_draw"] = *milliwatts;
  if (const auto megahertz = ask<unsigned>("nvmlDeviceGetClockInfo", gpu, kSmClock))
    figures["sm_clock"] = *megahertz;
  return figures;
}

}  // namespace teletensor::gpu
