// Stands in for libnvidia-ml.so.1. It starts only if SIMULATED_UTILIZATION is set. That is the
// first GPU's, each next one is a point busier, and other programs use a quarter of each one's
// memory.
#include <array>
#include <cstdlib>
#include <string_view>

#include "tests/gpu/simulator/faults.h"

namespace {

constexpr int kDriverNotLoaded = 9;
constexpr int kNotFound = 6;

std::array<unsigned, 10> utilizations{};

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's
#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() {
  const char* const first = std::getenv("SIMULATED_UTILIZATION");
  if (first == nullptr) return kDriverNotLoaded;
  for (unsigned i = 0; i < utilizations.size(); ++i)
    utilizations.at(i) = std::strtoul(first, nullptr, 10) + i;
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, unsigned** device) {
  const std::string_view text = uuid;
  if (!text.starts_with("GPU-670") || !text.ends_with("0000-0000-0000-0000-000000000000"))
    return kNotFound;
  *device = &utilizations.at(text[7] - '0');
  return 0;
}

int nvmlDeviceGetUtilizationRates(const unsigned* device, std::array<unsigned, 2>* rates) {
  *rates = {*device, 0};
  return 0;
}

int nvmlDeviceGetMemoryInfo(const unsigned* /*device*/, std::array<unsigned long long, 3>* memory) {
  constexpr unsigned long long kTotal = teletensor::simulator::kMemoryBytes;
  *memory = {kTotal, kTotal - (kTotal / 4), kTotal / 4};
  return 0;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-*)
