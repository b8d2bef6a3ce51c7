// A remote storage's allocation and its release are events for PyTorch's profiler, and for the
// history that `torch.cuda.memory._record_memory_history` keeps.
#pragma once

#include "client/python/device/devices.h"

namespace teletensor::device {

struct MemoryEvent {
  int device;
  std::uintptr_t address;
  std::int64_t change_bytes;  // Negative for a release.
  std::int64_t time_us;
  std::int64_t stack;  // As Python has numbered it, or -1.
};

// Whether anyone wants `note_memory` to be called.
inline std::atomic<bool> wants_memory_events = false;

// Comes after the device's account has changed. For a release it takes no GIL.
void note_memory(const Device& device, const void* address, std::int64_t change_bytes);

void report_memory_to_profiler(bool reports);
// It keeps the latest that many. With 0 it stops, and forgets them.
void keep_memory_history(std::size_t most_events, bool with_stacks);
std::vector<MemoryEvent> memory_history();

}  // namespace teletensor::device
