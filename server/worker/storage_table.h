// The StorageTable holds a session's storages: their memory, and what failures have done to them.
// It is used by the executor's thread, except `new_memory`.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>

#include "server/worker/quota.h"
#include "shared/base/error.h"

namespace teletensor::server {

// A failure, which all that it poisons or holds shares. Its number is unique in the session.
struct NumberedError : Error {
  NumberedError(const Error& error, std::uint64_t own_number) : Error(error), number(own_number) {}

  std::uint64_t number;
};
using Cause = std::shared_ptr<const NumberedError>;

struct GroupCall;
struct StoreFile;

// Bytes of a storage that a collective is using.
struct Loan {
  GroupCall* borrower;
  std::uint64_t begin_bytes;
  std::uint64_t end_bytes;
  bool writes;
};

// The unsettled checks that a storage depends on. Bit i stands for the check numbered `as_of` - i.
struct Dependencies {
  std::uint64_t as_of = 0;
  std::uint64_t poisoning = 0;  // If one of these fails, the storage has no values.
  std::uint64_t holding = 0;    // If one of these fails, an update to it was skipped.
};

struct Storage {
  std::unique_ptr<Buffer> buffer;  // Null if there are no bytes, or the storage was born poisoned.
  std::uint64_t size_bytes = 0;
  DeviceId device{};
  bool live = false;
  bool written = false;
  Cause poison;
  // See Failures.
  std::uint64_t born_at = 0;  // The position of the instruction that made it.
  std::uint64_t held_in_incident = 0;
  Dependencies checks;              // See PendingChecks.
  std::vector<Loan> loans;          // See Collectives.
  std::shared_ptr<StoreFile> file;  // See StoreFiles.
  // See CacheFiller.
  bool uploaded = false;
  std::uint64_t uncached_end_bytes = 0;
};

class StorageTable {
 public:
  StorageTable(Backend& backend, const Quota& quota);

  // Adds a storage that has no memory yet. It stays at its address until it is freed.
  Storage& create(StorageId id, DeviceId device, std::uint64_t size_bytes);
  Storage& at(StorageId id);
  void free(Storage& storage);
  // Null if there is none.
  Storage* find(StorageId id);
  // As `create`, for a storage of the program that is running, which has a slot and no id.
  Storage& create_local(StorageId slot, DeviceId device, std::uint64_t size_bytes);
  // With those that are not live.
  template <class Visit>
  void for_each(const Visit& visit) {
    std::ranges::for_each(by_id_, visit);
    std::ranges::for_each(locals_, visit);
  }

  // No id from this one on is in use.
  std::size_t end_id() const { return by_id_.size(); }

  const Quota& quota() const { return quota_; }
  void give_memory(Storage& storage, std::unique_ptr<Buffer> buffer);
  // Allocates a storage's memory, if it lacks it.
  void provide_memory(Storage& storage);
  void take_memory_back(Storage& storage);
  // Counts against the limit from now on, so it must become a storage's.
  std::unique_ptr<Buffer> new_memory(DeviceId device, std::uint64_t size_bytes);

 private:
  Backend& backend_;
  const Quota& quota_;
  std::deque<Storage> by_id_;
  std::deque<Storage> locals_;
};

}  // namespace teletensor::server
