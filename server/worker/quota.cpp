#include "server/worker/quota.h"

#include <malloc.h>

#include <algorithm>

#include "server/worker/host_memory.h"
#include "shared/backends/plugin.h"
#include "shared/base/error.h"

namespace teletensor::server {

Quota::Quota(Ledger ledger, std::size_t row, std::vector<SessionDevice> devices,
             std::uint64_t limit_bytes)
    : ledger_(std::move(ledger)),
      own_(ledger_.row(row)),
      devices_(std::move(devices)),
      limit_bytes_(limit_bytes),
      peak_bytes_(devices_.size()),
      device_bytes_(devices_.size()) {
  if (devices_.empty() || devices_.front().name.kind == "cpu") return;
  plugin_ = &load_plugin(devices_.front().name.kind);
  for (std::size_t i = 0; i < devices_.size(); ++i)
    device_bytes_[i] = plugin_->describe_device(devices_[i].name.index).memory_bytes;
}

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
  if (size_bytes == 0) return;
  if (is_on_host(device) && has_room(device, size_bytes)) require_host_memory(size_bytes);
  if (limit_bytes_ == 0) return;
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

void Quota::require_host_memory(std::uint64_t size_bytes) const {
  // Looking takes as long as filling a few megabytes does.
  constexpr std::uint64_t kExamineBytes = std::uint64_t{256} << 20;
  if (const std::uint64_t left = unexamined_bytes_; size_bytes <= left) {
    unexamined_bytes_ = left - size_bytes;
    return;
  }
  HostMemory host = limit_host_memory(own_.total_bytes());
  if (size_bytes > host.free_bytes && malloc_trim(0) != 0)
    host = limit_host_memory(own_.total_bytes());
  if (size_bytes > host.free_bytes) {
    throw Error(ErrorKind::kOutOfMemory, "out of memory: asked for ", format_bytes(size_bytes),
                " with ", format_bytes(host.free_bytes), " of the server's ",
                format_bytes(host.total_bytes),
                " free; free tensors, use a smaller batch, or see who else is using the machine");
  }
  unexamined_bytes_ = std::min(host.free_bytes - size_bytes, kExamineBytes);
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
  const std::uint64_t held = own_.held_bytes[column(device)] += change_bytes;
  std::atomic<std::uint64_t>& peak = peak_bytes_[std::size_t(device)];
  if (held > peak.load(std::memory_order_relaxed)) peak.store(held, std::memory_order_relaxed);
  if (limit_bytes_ != 0) own_.claimed_bytes[column(device)] = 0;
}

MemoryUse Quota::held(DeviceId device) const {
  const std::uint64_t held = own_.held_bytes[column(device)];
  return {held, held, peak_bytes_[std::size_t(device)]};
}

void Quota::reset_peak(DeviceId device) const {
  peak_bytes_[std::size_t(device)] = own_.held_bytes[column(device)].load();
}

bool Quota::is_users_only_session() const {
  return std::ranges::all_of(
      ledger_.rows(), [this](const Ledger::Row& row) { return &row == &own_ || row.session == 0; });
}

void Quota::set_reserved(DeviceId device, std::uint64_t size_bytes) const {
  own_.reserved_bytes[column(device)] = size_bytes;
}

Quota::Others Quota::others(DeviceId device) const {
  Others total;
  for (const Ledger::Row& row : ledger_.rows()) {
    if (&row == &own_) continue;
    const std::uint64_t tensors =
        row.claimed_bytes[column(device)] + row.held_bytes[column(device)];
    const std::uint64_t reserved = std::max(tensors, row.reserved_bytes[column(device)].load());
    total.reserved_bytes += reserved;
    total.freed_bytes += reserved - tensors;
  }
  return total;
}

void Quota::ask_others_to_trim(DeviceId device) const {
  for (Ledger::Row& row : ledger_.rows()) {
    if (&row != &own_ && row.reserved_bytes[column(device)] > row.held_bytes[column(device)])
      row.owes_trim = 1;
  }
}

bool Quota::others_owe_trim() const {
  return std::ranges::any_of(ledger_.rows(), [this](const Ledger::Row& row) {
    return &row != &own_ && row.session != 0 && row.owes_trim != 0;
  });
}

Quota::Memory Quota::physical_memory(DeviceId device, std::uint64_t freed_bytes) const {
  if (is_on_host(device)) {
    const HostMemory host = limit_host_memory(own_.total_bytes());
    return {host.free_bytes, host.total_bytes};
  }
  const std::uint64_t total_bytes = device_bytes_[std::size_t(device)];
  const std::optional<std::uint64_t> unused =
      plugin_->free_memory_bytes(devices_[std::size_t(device)].name.index);
  return {unused ? std::min(*unused + freed_bytes, total_bytes)
                 : total_bytes - std::min(taken_bytes(device), total_bytes),
          total_bytes};
}

Quota::Memory Quota::memory(DeviceId device, std::uint64_t freed_bytes) const {
  const Memory physical = physical_memory(device, freed_bytes);
  if (limit_bytes_ == 0) return physical;
  return {std::min(physical.free_bytes, limit_bytes_ - std::min(taken_bytes(device), limit_bytes_)),
          std::min(physical.total_bytes, limit_bytes_)};
}

bool Quota::is_tighter_than_device(DeviceId device) const {
  return !has_room(device, physical_memory(device, 0).free_bytes);
}

// The executor goes on meanwhile, so the limit's part is worked out without this session's own row.
std::uint64_t Quota::ceiling_bytes(DeviceId device) const {
  const std::uint64_t own =
      std::max(own_.held_bytes[column(device)].load(), own_.reserved_bytes[column(device)].load());
  const std::uint64_t physical = own + physical_memory(device, 0).free_bytes;
  if (limit_bytes_ == 0) return physical;
  const Others rest = others(device);
  const std::uint64_t tensors = rest.reserved_bytes - rest.freed_bytes;
  return std::min(physical, limit_bytes_ - std::min(tensors, limit_bytes_));
}

}  // namespace teletensor::server
