#include "shared/backends/cuda/driver/gpu_memory.h"

#include <dlfcn.h>

#include "shared/base/text.h"

namespace teletensor {
namespace {

// nvmlMemory_t.
struct Memory {
  unsigned long long total, free, used;
};

template <class... Arguments>
bool succeeds(const char* name, Arguments... arguments) {
  static void* const kLibrary = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* const function = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

}  // namespace

std::optional<std::uint64_t> free_gpu_bytes(const GpuInfo& gpu) {
  static const bool kStarted = succeeds("nvmlInit_v2");
  std::string name = to_hex(gpu.uuid);
  for (const std::size_t place : {20, 16, 12, 8}) name.insert(place, "-");
  name.insert(0, "GPU-");
  void* device = nullptr;
  Memory memory{};
  if (kStarted && succeeds("nvmlDeviceGetHandleByUUID", name.c_str(), &device) &&
      succeeds("nvmlDeviceGetMemoryInfo", device, &memory))
    return memory.free;
  return std::nullopt;
}

}  // namespace teletensor
