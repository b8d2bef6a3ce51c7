// A session's storages: their memory, what it adds up to, and what failures have done to them.
// Used by the executor's thread, except `used_bytes`.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "shared/backends/backend.h"
#include "shared/base/error.h"

namespace teletensor::server {

using Cause = std::shared_ptr<const Error>;

struct Storage {
  std::unique_ptr<Buffer> buffer;  // Null if there are no bytes, or the storage was born poisoned.
  std::uint64_t size_bytes = 0;
  DeviceId device{};
  bool live = false;
  bool written = false;
  Cause poison;
  // See Failures.
  std::uint64_t born_in_incident = 0;
  std::uint64_t held_in_incident = 0;
};

class StorageTable {
 public:
  // A limit of 0 is no limit.
  StorageTable(std::size_t devices, std::uint64_t limit_bytes);

  // Adds a storage that has no memory yet. It stays at its address until it is freed.
  Storage& create(StorageId id, DeviceId device, std::uint64_t size_bytes);
  Storage& at(StorageId id);
  void free(StorageId id);

  // Throws if the device's limit leaves no room for that much more.
  void require_room(DeviceId device, std::uint64_t size_bytes) const;
  void give_memory(Storage& storage, std::unique_ptr<Buffer> buffer);

  std::uint64_t used_bytes() const { return used_bytes_.load(std::memory_order_relaxed); }

 private:
  void account(DeviceId device, std::int64_t change_bytes);

  std::deque<Storage> by_id_;
  std::vector<std::uint64_t> used_bytes_by_device_;
  std::uint64_t limit_bytes_;
  std::atomic<std::uint64_t> used_bytes_ = 0;
};

}  // namespace teletensor::server
