// A session's storages: their memory, what it adds up to, and what failures have done to them.
// Used by the executor's thread, except `used_bytes` and `new_memory`.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "shared/backends/backend.h"
#include "shared/base/error.h"

namespace teletensor::server {

using Cause = std::shared_ptr<const Error>;

struct GroupCall;

// Bytes of a storage that a collective is using.
struct Loan {
  GroupCall* borrower;
  std::uint64_t begin_bytes;
  std::uint64_t end_bytes;
  bool writes;
};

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
  std::vector<Loan> loans;  // See Collectives.
};

// Throws unless those bytes are inside the storage.
void check_range(const Storage& storage, std::uint64_t offset, std::uint64_t length);

class StorageTable {
 public:
  // A limit of 0 is no limit.
  StorageTable(Backend& backend, std::uint64_t limit_bytes);

  // Adds a storage that has no memory yet. It stays at its address until it is freed.
  Storage& create(StorageId id, DeviceId device, std::uint64_t size_bytes);
  Storage& at(StorageId id);
  void free(Storage& storage);

  // Whether the device's limit leaves room for that much more. The second throws if not.
  bool has_room(DeviceId device, std::uint64_t size_bytes) const;
  void require_room(DeviceId device, std::uint64_t size_bytes) const;
  void give_memory(Storage& storage, std::unique_ptr<Buffer> buffer);
  // Allocates a storage's memory, if it lacks it.
  void provide_memory(Storage& storage);
  // Counts against the limit from now on, so it must become a storage's.
  std::unique_ptr<Buffer> new_memory(DeviceId device, std::uint64_t size_bytes);

  std::uint64_t used_bytes() const;

 private:
  void account(DeviceId device, std::int64_t change_bytes);

  Backend& backend_;
  std::deque<Storage> by_id_;
  std::vector<std::atomic<std::uint64_t>> used_bytes_by_device_;
  std::uint64_t limit_bytes_;
};

}  // namespace teletensor::server
