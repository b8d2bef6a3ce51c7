#include "server/worker/storage_access.h"

#include "server/worker/collectives.h"

namespace teletensor::server {
namespace {

void check_range(const StorageUse& use) {
  const std::uint64_t total_bytes = use.storage->size_bytes;
  if (use.size_bytes == StorageUse::kAllBytes ||
      (use.offset_bytes <= total_bytes && use.size_bytes <= total_bytes - use.offset_bytes))
    return;
  throw Error(ErrorKind::kValue, use.size_bytes, " bytes at offset ", use.offset_bytes,
              " lie outside a storage of ", total_bytes, " bytes");
}

}  // namespace

Lease StorageAccess::acquire(std::span<const StorageUse> uses, Purpose purpose) {
  for (const StorageUse& use : uses) {
    if (!use.storage->loans.empty()) collectives_.wait_for(use);
  }
  Lease lease;
  if (purpose == Purpose::kOp) {
    lease.depends_on = settle_for_op(uses);
  } else if (purpose == Purpose::kTransfer) {
    for (const StorageUse& use : uses) {
      checks_.settle(use.writes() ? checks_.due_before_changing(*use.storage)
                                  : checks_.blocking(*use.storage));
    }
  }
  for (const StorageUse& use : uses) {
    lease.refusal = find_refusal(use, purpose);
    if (lease.refusal) return lease;
    check_range(use);
  }
  for (const StorageUse& use : uses) {
    Storage& storage = *use.storage;
    storages_.provide_memory(storage);  // Only one that is being cured can lack it.
    if (!use.writes() || !storage.buffer) continue;
    filler_.before_change(storage, use.offset_bytes);
    ++storage.buffer->version;
  }
  return lease;
}

// Settles the checks without which the op's writes could not be undone, and returns the others that
// it depends on.
PendingChecks::Set StorageAccess::settle_for_op(std::span<const StorageUse> uses) {
  if (checks_.empty()) return 0;
  checks_.make_room();
  const auto find_dependencies = [&] {
    PendingChecks::Set found = 0;
    for (const StorageUse& use : uses) {
      if (!use.replaces_all()) found |= checks_.blocking(*use.storage);
    }
    return found;
  };
  const PendingChecks::Set inputs = find_dependencies();
  PendingChecks::Set due = 0;
  for (const StorageUse& use : uses) {
    if (use.writes()) due |= checks_.due_before_writing(*use.storage, inputs);
  }
  if (due == 0) return inputs;
  checks_.settle(due);
  return find_dependencies();
}

Cause StorageAccess::find_refusal(const StorageUse& use, Purpose purpose) {
  if (purpose == Purpose::kReadback) return use.storage->poison;
  Cause cause = use.replaces_all() ? nullptr : failures_.blocks_reading(*use.storage);
  if (!cause && use.writes()) cause = failures_.blocks_writing(*use.storage);
  return cause;
}

void StorageAccess::skip(std::span<const StorageUse> uses, const Cause& cause) {
  for (const StorageUse& use : uses) {
    if (!use.writes()) continue;
    checks_.settle_all();  // One of those may be the first failure.
    failures_.skip_update(*use.storage, cause);
  }
}

void StorageAccess::replace_memory(Storage& storage, std::unique_ptr<Buffer> buffer) {
  if (storage.size_bytes == 0) return;
  storage.buffer = std::move(buffer);
  storages_.quota().account(storage.device, 0);  // It ends the claim for the new memory.
}

void StorageAccess::free(Storage& storage) {
  filler_.before_free(storage);
  storage.loans.empty() ? storages_.free(storage) : collectives_.free_after_calls(storage);
}

}  // namespace teletensor::server
