// Stands in for libcuda.so.1. The environment says what machine it is on:
//
//   SIMULATED_GPUS           how many [6]
//   SIMULATED_CUDA_VERSION   [that of the toolkit]
//   SIMULATED_ARCHITECTURE   [the first that the build has]
//   SIMULATED_INIT_STATUS    what cuInit returns [0]
//   SIMULATED_MEMORY_POOLS   0 for a GPU that lacks them [1]
//   SIMULATED_DEVICE_FILE    a file that cuInit needs, and makes if it may, as the driver does
//   SIMULATED_LOSS_FILE      while this file exists, cuInit finds no GPU
#include <cuda.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "tests/gpu/simulator/faults.h"

namespace {

int setting(const char* name, int otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? int(std::strtol(value, nullptr, 10)) : otherwise;
}

int gpus() {
  const char* const loss = std::getenv("SIMULATED_LOSS_FILE");
  return loss != nullptr && access(loss, F_OK) == 0 ? 0 : setting("SIMULATED_GPUS", 6);
}

thread_local CUcontext current = nullptr;

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's
#pragma GCC visibility push(default)
extern "C" {

CUresult cuInit(unsigned /*flags*/) {
  const char* const file = std::getenv("SIMULATED_DEVICE_FILE");
  if (file != nullptr && access(file, F_OK) != 0 && !std::ofstream(file)) return CUDA_ERROR_UNKNOWN;
  // The driver names the thread that it starts, and gives up if it can't.
  if (!std::ofstream("/proc/self/task/" + std::to_string(gettid()) + "/comm"))
    return CUDA_ERROR_OPERATING_SYSTEM;
  return CUresult(setting("SIMULATED_INIT_STATUS", gpus() > 0 ? 0 : CUDA_ERROR_NO_DEVICE));
}

CUresult cuGetErrorString(CUresult /*status*/, const char** text) {
  *text = "a simulated failure";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = setting("SIMULATED_CUDA_VERSION", CUDA_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = gpus();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return index < gpus() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice /*device*/) {
  std::snprintf(name, room, "Simulated GPU");
  return CUDA_SUCCESS;
}

#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {{'g', char(device)}};
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(std::size_t* size_bytes, CUdevice /*device*/) {
  *size_bytes = teletensor::simulator::kMemoryBytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) {
    *value = setting("SIMULATED_MEMORY_POOLS", 1);
    return CUDA_SUCCESS;
  }
  const int architecture =
      setting("SIMULATED_ARCHITECTURE", std::array{TELETENSOR_CUDA_ARCHITECTURES}[0]);
  const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  *value = major ? architecture / 10 : architecture % 10;
  return major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-*)
