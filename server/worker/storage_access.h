// StorageAccess is the one way to a storage's bytes. An op, an upload, a readback and a collective
// each say which bytes they will use and how, and get a lease. Acquiring it deals with all that
// could stand in their way: collectives that still use those bytes, checks that the device has yet
// to answer, earlier failures, and the cache's reading of weights that are about to change. It is
// used by the executor's thread.
#pragma once

#include "server/cache/filler.h"
#include "server/worker/pending_checks.h"

namespace teletensor::server {

class Collectives;

struct StorageUse {
  // As a size, this stands for all of the storage, however large that is or becomes.
  static constexpr std::uint64_t kAllBytes = UINT64_MAX;

  bool writes() const { return access != Access::kRead; }
  // Such a use needs none of the old values, so it cures a poisoned storage.
  bool replaces_all() const {
    return access == Access::kOverwrite && offset_bytes == 0 && size_bytes >= storage->size_bytes;
  }

  Storage* storage = nullptr;
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = kAllBytes;
  Access access = Access::kRead;  // It is kOverwrite only if every byte in the range is replaced.
};

// It is good until the executor starts on something else. A collective, which takes longer than
// that, turns it into loans.
struct Lease {
  // If this is set, the bytes must be left alone, because of that earlier failure.
  Cause refusal;
  // The checks that an op goes on to depend on.
  PendingChecks::Set depends_on = 0;
};

class StorageAccess {
 public:
  enum class Purpose : std::uint8_t {
    kOp,        // It may run ahead of unsettled checks, which its outputs then depend on.
    kTransfer,  // An upload or a collective, which can't be taken back.
    kReadback,  // Its caller has settled the checks. It may read what an incident holds.
  };

  StorageAccess(StorageTable& storages, Failures& failures, PendingChecks& checks,
                CacheFiller& filler, Collectives& collectives)
      : storages_(storages),
        failures_(failures),
        checks_(checks),
        filler_(filler),
        collectives_(collectives) {}

  // It may wait. It throws if some bytes lie outside their storage, or if there is no memory for a
  // storage that is being cured.
  Lease acquire(std::span<const StorageUse> uses, Purpose purpose);
  Lease acquire(const StorageUse& use, Purpose purpose) { return acquire({&use, 1}, purpose); }

  // Notes that the writes among these have not happened.
  void skip(std::span<const StorageUse> uses, const Cause& cause);

  // Gives a storage other memory of the same size, under a lease to overwrite all of it.
  void replace_memory(Storage& storage, std::unique_ptr<Buffer> buffer);

  // Frees the storage's id now, and its memory when nothing is using that.
  void free(Storage& storage);

 private:
  PendingChecks::Set settle_for_op(std::span<const StorageUse> uses);
  Cause find_refusal(const StorageUse& use, Purpose purpose);

  StorageTable& storages_;
  Failures& failures_;
  PendingChecks& checks_;
  CacheFiller& filler_;
  Collectives& collectives_;
};

}  // namespace teletensor::server
