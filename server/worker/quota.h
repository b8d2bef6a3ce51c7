// A Quota is a session's share of its user's limit on device memory. Any thread may use it.
#pragma once

#include "server/ipc/ledger.h"
#include "shared/backends/plugin.h"

namespace teletensor::server {

struct SessionDevice {
  DeviceName name;
  std::size_t position = 0;  // In the server's list.
};

class Quota {
 public:
  // The limit is for each device, and 0 is none.
  Quota(Ledger ledger, std::size_t row, std::vector<SessionDevice> devices,
        std::uint64_t limit_bytes);

  std::uint64_t limit_bytes() const { return limit_bytes_; }

  bool has_room(DeviceId device, std::uint64_t size_bytes) const;
  // Throws if there is none, or if a CPU device's host has none. Otherwise the user's other
  // sessions leave that room, until the next `claim` or `account` for the device.
  void claim(DeviceId device, std::uint64_t size_bytes) const;
  void account(DeviceId device, std::int64_t change_bytes) const;

  struct Memory {
    std::uint64_t free_bytes;
    std::uint64_t total_bytes;
  };
  // Of the limit or of the device, whichever is less. The session can reuse `freed_bytes` of what
  // the device counts as taken.
  Memory memory(DeviceId device, std::uint64_t freed_bytes) const;
  // Whether the limit leaves less room than the device has.
  bool is_tighter_than_device(DeviceId device) const;
  // The most that this session's tensors could now take.
  std::uint64_t ceiling_bytes(DeviceId device) const;
  // This session's tensors.
  MemoryUse held(DeviceId device) const;
  void reset_peak(DeviceId device) const;
  bool is_users_only_session() const;

  // The rest is for MemoryBudget.
  void set_reserved(DeviceId device, std::uint64_t size_bytes) const;
  struct Others {
    std::uint64_t reserved_bytes = 0;
    std::uint64_t freed_bytes = 0;  // Of those.
  };
  Others others(DeviceId device) const;
  void ask_others_to_trim(DeviceId device) const;
  bool others_owe_trim() const;
  bool owes_trim() const { return own_.owes_trim != 0; }
  void note_trimmed() const { own_.owes_trim = 0; }

 private:
  std::size_t column(DeviceId device) const { return devices_[std::size_t(device)].position; }
  bool is_on_host(DeviceId device) const { return device_bytes_[std::size_t(device)] == 0; }
  std::uint64_t taken_bytes(DeviceId device) const;
  Memory physical_memory(DeviceId device, std::uint64_t freed_bytes) const;
  void require_host_memory(std::uint64_t size_bytes) const;
  std::string describe_other_holder(DeviceId device) const;

  Ledger ledger_;
  Ledger::Row& own_;
  std::vector<SessionDevice> devices_;
  std::uint64_t limit_bytes_;
  mutable std::vector<std::atomic<std::uint64_t>> peak_bytes_;
  Plugin* plugin_ = nullptr;                 // Null for CPU devices.
  std::vector<std::uint64_t> device_bytes_;  // 0 for a device that uses the host's memory.
  // What may be allocated on the host before its memory is looked at again.
  mutable std::atomic<std::uint64_t> unexamined_bytes_ = 0;
};

}  // namespace teletensor::server
