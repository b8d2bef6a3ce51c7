// This is the table of the process's remote devices, which says which session stands behind each
// index.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <memory>

#include "client/connection/connection.h"
#include "client/python/device/plan.h"
#include "client/python/device/storage_slots.h"

namespace teletensor::device {

inline constexpr c10::DeviceType kRemote = c10::DeviceType::PrivateUse1;

// One device of one session. Its tensors keep it alive, so a later session that takes its index is
// never confused with it.
struct Device : std::enable_shared_from_this<Device> {
  // These throw in a forked child, which must not touch its parent's session.
  client::Stream& stream() const { return live_connection()->stream(); }
  const std::shared_ptr<client::Connection>& live_connection() const;
  c10::Device torch_device() const { return {kRemote, index}; }
  const DeviceName& name() const { return connection->devices()[std::size_t(id)]; }
  bool is_gpu() const { return std::string_view(name().kind) != "cpu"; }
  std::uint16_t protocol() const { return connection->welcome().protocol; }
  client::MemoryAccount& account() const { return connection->stream().account(id); }
  // What the program's own tensors take.
  std::int64_t allocated_bytes() const { return account().allocated_bytes() - retained_bytes; }

  std::shared_ptr<client::Connection> connection;
  DeviceId id{};
  c10::DeviceIndex index = 0;
  std::atomic<std::int64_t> retained_bytes = 0;  // By the undo log alone.
  std::atomic<std::int64_t> peak_allocated_bytes = 0;
  std::atomic<std::int64_t> cap_bytes = INT64_MAX;  // That the program has set for itself.
  PlanCache plans;
  StorageSlots storages;
};

// Returns the index of the server's first device. A link whose session is alive gives the same
// devices again; one whose session has ended gets its old indices back.
c10::DeviceIndex connect(const net::Link& link,
                         std::optional<std::chrono::milliseconds> silence_limit);

std::vector<std::shared_ptr<Device>> all_devices();
// Each once, with those that have ended. A forked child has none.
std::vector<std::shared_ptr<client::Connection>> all_sessions();

c10::DeviceIndex device_count();
// A negative index stands for the thread's current device.
std::shared_ptr<Device> device_at(c10::DeviceIndex index);
c10::DeviceIndex& current_device();
bool in_forked_child();
void refuse_in_forked_child();

}  // namespace teletensor::device
