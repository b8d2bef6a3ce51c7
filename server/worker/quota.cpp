#include "server/worker/quota.h"

#include "server/ipc/process_memory.h"
#include "shared/backends/gpu_memory.h"
#include "shared/base/error.h"

namespace teletensor::server {

Quota::Quota(Ledger ledger, std::size_t row, std::vector<SessionDevice> devices,
             std::uint64_t limit_bytes)
    : ledger_(std::move(ledger)),
      own_(ledger_.row(row)),
      devices_(std::move(devices)),
      limit_bytes_(limit_bytes) {}

std::uint64_t Quota::taken_bytes(DeviceId device) const {
  std::uint64_t total = 0;
  // A claim turns into a holding, so it is read first.
  for (const Ledger::Row& row : ledger_.rows()) {
    if (&row != &own_) total += row.claimed_bytes[column(device)];
    total += row.held_bytes[column(device)];
  }
  return total;
}

bool Quota::has_room(DeviceId device, std::uint64_t size_bytes) const {
  return limit_bytes_ == 0 ||
         size_bytes <= limit_bytes_ - std::min(taken_bytes(device), limit_bytes_);
}

void Quota::claim(DeviceId device, std::uint64_t size_bytes) const {
  if (limit_bytes_ == 0 || size_bytes == 0) return;
  // Of two sessions that claim at once, at least one sees the other's.
  std::atomic<std::uint64_t>& claimed = own_.claimed_bytes[column(device)];
  if (has_room(device, size_bytes)) {
    claimed = size_bytes;
    if (has_room(device, size_bytes)) return;
    claimed = 0;
  }
  throw Error(ErrorKind::kOutOfMemory, "out of memory: asked for ", format_bytes(size_bytes),
              " with ", format_bytes(taken_bytes(device)), " of your ", format_bytes(limit_bytes_),
              " in use; free tensors, use a smaller batch, or ask for a larger --memory",
              describe_other_holder(device));
}

std::string Quota::describe_other_holder(DeviceId device) const {
  std::uint64_t most_bytes = 0;
  std::string id;
  for (const Ledger::Row& row : ledger_.rows()) {
    const std::uint64_t held = row.held_bytes[column(device)];
    if (&row == &own_ || held <= most_bytes) continue;
    most_bytes = held;
    id = format_session_id(row.session);
  }
  return id.empty() ? ""
                    : concat(". Your other session ", id, " holds ", format_bytes(most_bytes),
                             " of that; `teletensor sessions --end ", id, "` frees it");
}

void Quota::account(DeviceId device, std::int64_t change_bytes) const {
  own_.held_bytes[column(device)] += change_bytes;
  if (limit_bytes_ != 0) own_.claimed_bytes[column(device)] = 0;
}

Quota::Memory Quota::memory(DeviceId device) const {
  const DeviceName& name = devices_[std::size_t(device)].name;
  const std::uint64_t taken = taken_bytes(device);
  Memory physical{};
  if (name.kind == "cuda") {
    const GpuInfo& gpu = require_gpu(name.index);
    physical = {free_gpu_bytes(gpu).value_or(gpu.memory_bytes - std::min(taken, gpu.memory_bytes)),
                gpu.memory_bytes};
  } else {
    physical = {bytes_listed("/proc/meminfo", "MemAvailable"),
                bytes_listed("/proc/meminfo", "MemTotal")};
  }
  if (limit_bytes_ == 0) return physical;
  return {std::min(physical.free_bytes, limit_bytes_ - std::min(taken, limit_bytes_)),
          std::min(physical.total_bytes, limit_bytes_)};
}

}  // namespace teletensor::server
