// What only HIP has. The environment says what machine it is on:
//
//   SIMULATED_GPUS          how many [6]
//   SIMULATED_TARGET        gfx9… has wavefronts of 64, and later ones of 32 [gfx90a]
//   SIMULATED_HIP_VERSION   as 604 for 6.4 [702]

#include <cstdio>
#include <cstdlib>
#include <string>

#include "tests/gpu/simulator/machine.h"

namespace teletensor::simulator {
namespace {

std::string setting(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

int gpus() { return std::stoi(setting("SIMULATED_GPUS", "6")); }
std::string target() { return setting("SIMULATED_TARGET", "gfx90a"); }
int version() { return std::stoi(setting("SIMULATED_HIP_VERSION", "702")); }

constexpr int kFirstBus = 0xc1;

thread_local int current = 0;

}  // namespace

int current_gpu() { return current; }
bool is_default(Stream stream) { return stream == nullptr; }
bool has_full_graphs() { return version() >= 702; }

int warp_size() {
  static const int kLanes = target().starts_with("gfx9") ? 64 : 32;
  return kLanes;
}

}  // namespace teletensor::simulator

using namespace teletensor::simulator;

// NOLINTBEGIN(readability-*): the names are AMD's
extern "C" {

hipError_t hipRuntimeGetVersion(int* number) {
  *number = (version() * 100000) + 43482;
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int* count) {
  *count = gpus();
  return *count > 0 ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int gpu) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Simulated GPU");
  std::snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s:sramecc+:xnack-",
                target().c_str());
  properties->totalGlobalMem = kMemoryBytes;
  properties->major = warp_size() == 64 ? 9 : 11;
  properties->warpSize = warp_size();
  properties->pciBusID = kFirstBus + gpu;
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* address, int room, int gpu) {
  std::snprintf(address, room, "0000:%02x:00.0", kFirstBus + gpu);
  return hipSuccess;
}

hipError_t hipGetDevice(int* gpu) {
  *gpu = current;
  return hipSuccess;
}

hipError_t hipSetDevice(int gpu) {
  static const int kGpus = gpus();
  if (gpu >= kGpus) return hipErrorInvalidDevice;
  current = gpu;
  return hipSuccess;
}

// Unlike CUDA, it has a priority below the default.
hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 1;
  *highest = -1;
  return hipSuccess;
}

hipError_t hipHostMalloc(void** data, std::size_t size_bytes, unsigned /*flags*/) {
  return allocate(data, kPinned, size_bytes);
}

hipError_t hipHostFree(void* data) { return hipFree(data); }
}
// NOLINTEND(readability-*)
