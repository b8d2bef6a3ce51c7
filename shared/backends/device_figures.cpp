#include "shared/backends/device_figures.h"

#include <fstream>
#include <thread>

#include "shared/base/process_memory.h"

namespace teletensor {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kShortestSample = 100ms;
constexpr auto kLongestSample = 5s;

// Of all cores together, since the machine started.
struct Ticks {
  Clock::time_point read_at = Clock::now();
  std::int64_t busy = 0;
  std::int64_t all = 0;
};

Ticks read_ticks() {
  constexpr int kIdle = 3;
  constexpr int kWaitingForDisk = 4;
  constexpr int kColumns = 8;  // The later ones repeat what is in these.
  std::ifstream file("/proc/stat");
  std::string heading;
  file >> heading;
  Ticks ticks;
  std::int64_t count = 0;
  for (int column = 0; column < kColumns && file >> count; ++column) {
    ticks.all += count;
    if (column != kIdle && column != kWaitingForDisk) ticks.busy += count;
  }
  return ticks;
}

// Since the last call, unless that was too long ago to mean anything.
std::optional<std::int64_t> percent_of_cores_busy() {
  static std::optional<Ticks> last;
  static std::optional<std::int64_t> percent;
  if (!last || Clock::now() - last->read_at > kLongestSample) {
    last = read_ticks();
    std::this_thread::sleep_for(kShortestSample);
  }
  if (Clock::now() - last->read_at < kShortestSample) return percent;
  const Ticks now = read_ticks();
  if (now.all > last->all) percent = 100 * (now.busy - last->busy) / (now.all - last->all);
  last = now;
  return percent;
}

Figures measure_host() {
  Figures figures = {{"multi_processor_count", std::thread::hardware_concurrency()}};
  if (const std::optional<std::int64_t> percent = percent_of_cores_busy())
    figures["utilization"] = *percent;
  if (const std::int64_t total_bytes = bytes_listed("/proc/meminfo", "MemTotal"); total_bytes > 0) {
    figures["device_memory_total"] = total_bytes;
    figures["device_memory_used"] = total_bytes - bytes_listed("/proc/meminfo", "MemAvailable");
  }
  return figures;
}

}  // namespace

Figures measure_device(const DeviceName& device) {
  return device.kind == "cpu" ? measure_host()
                              : load_plugin(device.kind).measure_device(device.index);
}

}  // namespace teletensor
