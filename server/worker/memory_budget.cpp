#include "server/worker/memory_budget.h"

#include <malloc.h>

#include <limits>
#include <thread>

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kLeastScratchBytes = std::uint64_t{256} << 20;
// An idle session looks for a request once a second, and a busy one after each batch.
constexpr auto kTrimTime = 3s;

std::uint64_t less(std::uint64_t size_bytes, std::uint64_t taken_bytes) {
  return size_bytes - std::min(size_bytes, taken_bytes);
}

}  // namespace

MemoryBudget::MemoryBudget(Backend& backend, const Quota& quota, AskForRoom ask_for_room)
    : backend_(backend),
      quota_(quota),
      ask_for_room_(std::move(ask_for_room)),
      accounts_(backend.devices().size()) {}

bool MemoryBudget::have_another_parked(DeviceId device, std::uint64_t size_bytes) {
  // Nobody is disturbed for what could not fit anyway.
  if (size_bytes > less(quota_.memory(device, 0).total_bytes, quota_.held(device).in_use_bytes))
    return false;
  accounts_[std::size_t(device)].unexamined_bytes = kExamineBytes;  // Its cap may rise.
  return ask_for_room_(device, quota_.is_tighter_than_device(device));
}

// A backend that keeps no account has reserved just its tensors.
MemoryUse MemoryBudget::measure(DeviceId device) {
  const std::optional<MemoryUse> use = backend_.memory_use(device);
  if (use) quota_.set_reserved(device, use->reserved_bytes);
  return use ? *use : quota_.held(device);
}

void MemoryBudget::examine(DeviceId device, std::uint64_t size_bytes) {
  Account& account = accounts_[std::size_t(device)];
  account.unexamined_bytes = 0;
  const std::uint64_t limit = quota_.limit_bytes();
  if (limit == 0 || limit >= std::numeric_limits<std::int64_t>::max()) return;
  // An op needs room beside its tensors, and an allocator rounds up.
  const std::uint64_t scratch = std::max(limit / 8, kLeastScratchBytes);
  const MemoryUse own = measure(device);
  Quota::Others others = quota_.others(device);
  const bool is_cramped =
      less(limit + scratch, others.reserved_bytes) < own.in_use_bytes + size_bytes + (scratch / 2);
  if (is_cramped && others.freed_bytes > account.unreleasable_bytes) {
    wait_for_others_to_trim(device);
    others = quota_.others(device);
    account.unreleasable_bytes = others.freed_bytes;
  }
  account.unreleasable_bytes = std::min(account.unreleasable_bytes, others.freed_bytes);
  const std::uint64_t cap = less(limit + scratch, others.reserved_bytes);
  if (std::exchange(account.cap_bytes, cap) == cap) return;
  backend_.limit_memory(device, cap);
  if (own.reserved_bytes > cap) trim();  // Two sessions have grown at the same moment.
}

void MemoryBudget::wait_for_others_to_trim(DeviceId device) {
  quota_.ask_others_to_trim(device);
  for (const auto deadline = std::chrono::steady_clock::now() + kTrimTime;
       quota_.others_owe_trim() && std::chrono::steady_clock::now() < deadline;) {
    if (quota_.owes_trim()) trim();  // The others may be waiting for this one too.
    std::this_thread::sleep_for(1ms);
  }
}

void MemoryBudget::publish() {
  if (quota_.owes_trim()) trim();
  for (std::size_t i = 0; i < accounts_.size(); ++i) {
    // With nothing examined since the last time, the batch has not used the device.
    if (std::exchange(accounts_[i].unexamined_bytes, kExamineBytes) != kExamineBytes)
      measure(DeviceId(i));
  }
}

void MemoryBudget::trim() {
  backend_.release_cached_memory();
  malloc_trim(0);
  for (std::size_t i = 0; i < accounts_.size(); ++i) measure(DeviceId(i));
  quota_.note_trimmed();
}

void MemoryBudget::reset_peak(DeviceId device) {
  backend_.reset_peak_memory(device);
  quota_.reset_peak(device);
}

std::vector<Result> MemoryBudget::report(DeviceId device) {
  const MemoryUse use = measure(device);
  const auto [free_bytes, total_bytes] =
      quota_.memory(device, less(use.reserved_bytes, use.in_use_bytes));
  return {std::int64_t(free_bytes), std::int64_t(total_bytes), std::int64_t(use.reserved_bytes),
          std::int64_t(use.peak_reserved_bytes)};
}

}  // namespace teletensor::server
