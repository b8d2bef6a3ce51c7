#include "client/python/device/memory_events.h"

#include <c10/core/Allocator.h>

#include "client/python/device/python.h"

namespace teletensor::device {
namespace {

std::atomic<bool> has_profiler = false;
std::atomic<std::size_t> most_kept = 0;
std::atomic<bool> keeps_stacks = false;

struct History {
  static History& shared() {
    static auto* const history = new History;  // Tensors may outlive static objects.
    return *history;
  }

  std::mutex mutex;
  std::deque<MemoryEvent> events;
};

}  // namespace

void note_memory(const Device& device, const void* address, std::int64_t change_bytes) {
  if (change_bytes == 0) return;
  if (has_profiler) {
    const auto total_bytes = std::size_t(device.account().allocated_bytes());
    c10::reportMemoryUsageToProfiler(const_cast<void*>(address), change_bytes, total_bytes,
                                     total_bytes, device.torch_device());
  }
  if (most_kept == 0) return;
  const auto now = std::chrono::floor<std::chrono::microseconds>(std::chrono::system_clock::now());
  const MemoryEvent event{device.index, reinterpret_cast<std::uintptr_t>(address), change_bytes,
                          now.time_since_epoch().count(),
                          keeps_stacks && change_bytes > 0 ? stack_in_python() : -1};
  History& history = History::shared();
  const std::scoped_lock lock(history.mutex);
  history.events.push_back(event);
  while (history.events.size() > most_kept) history.events.pop_front();
}

void report_memory_to_profiler(bool reports) {
  has_profiler = reports;
  wants_memory_events = reports || most_kept > 0;
}

void keep_memory_history(std::size_t most_events, bool with_stacks) {
  History& history = History::shared();
  const std::scoped_lock lock(history.mutex);
  if (most_events == 0) history.events.clear();
  most_kept = most_events;
  keeps_stacks = with_stacks;
  wants_memory_events = has_profiler || most_events > 0;
}

std::vector<MemoryEvent> memory_history() {
  History& history = History::shared();
  const std::scoped_lock lock(history.mutex);
  return {history.events.begin(), history.events.end()};
}

}  // namespace teletensor::device
