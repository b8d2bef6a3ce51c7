// StorageSlots keeps the records of one device's storages, by id. Every op makes and frees some, so
// that takes no lock and no allocation: an id has one owner at a time, who alone writes its slot.
// Any thread may look a storage up by its address.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "client/python/device/known_values.h"
#include "shared/ops/instruction.h"

namespace teletensor::device {

struct Device;

// What stands behind a remote tensor's storage.
class RemoteStorage {
 public:
  RemoteStorage(std::shared_ptr<Device> owner, StorageId id, std::int64_t size,
                std::uint64_t position, bool written)
      : device(std::move(owner)), size_bytes(size), born_at(position), known(written), id_(id) {}

  // The id for an instruction that uses the storage so. There is no other way to it, so no write
  // can reach the server while the client still trusts the values that it knew.
  StorageId id(Access access) const {
    if (access != Access::kRead) known.forget();
    return id_;
  }

  std::shared_ptr<Device> device;
  std::int64_t size_bytes;
  // The stream's position when it was made. It is older than an op that fails at a later one.
  mutable std::uint64_t born_at;
  mutable KnownValues known;
  // Where PyTorch's storage starts within the server's. It is 0 unless the storage was made from an
  // address inside another, as by DLPack.
  std::int64_t start_bytes = 0;

 private:
  StorageId id_;
};

class StorageSlots {
 public:
  struct Slot {
    // A slot that a DataPtr points to is never empty.
    const RemoteStorage& storage() const { return *held; }  // NOLINT(*-unchecked-optional-access)

    std::optional<RemoteStorage> held;
    // The addresses that PyTorch knows it by. No two storages ever have the same.
    std::atomic<const char*> begin = nullptr;
    std::atomic<const char*> end = nullptr;
  };

  StorageSlots() = default;
  StorageSlots(const StorageSlots&) = delete;
  StorageSlots& operator=(const StorageSlots&) = delete;
  ~StorageSlots();

  Slot& operator[](StorageId id);
  // The one whose addresses include those, or null. The caller keeps that storage alive.
  const Slot* find(const char* begin, const char* end) const;
  // The address and the size of each.
  std::vector<std::pair<std::uintptr_t, std::int64_t>> ranges() const;

 private:
  static constexpr std::size_t kPageSlots = 1024;
  using Page = std::array<Slot, kPageSlots>;

  std::array<std::atomic<Page*>, kMaxStorages / kPageSlots> pages_{};
};

}  // namespace teletensor::device
