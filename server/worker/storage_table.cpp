#include "server/worker/storage_table.h"

#include <numeric>

namespace teletensor::server {

void check_range(const Storage& storage, std::uint64_t offset, std::uint64_t length) {
  if (offset <= storage.size_bytes && length <= storage.size_bytes - offset) return;
  throw Error(ErrorKind::kValue, length, " bytes at offset ", offset, " lie outside a storage of ",
              storage.size_bytes, " bytes");
}

StorageTable::StorageTable(Backend& backend, std::uint64_t limit_bytes)
    : backend_(backend),
      by_id_(1),
      used_bytes_by_device_(backend.devices().size()),
      limit_bytes_(limit_bytes) {
  by_id_.front().live = true;
}

Storage& StorageTable::create(StorageId id, DeviceId device, std::uint64_t size_bytes) {
  const auto index = static_cast<std::size_t>(id);
  if (index >= by_id_.size()) by_id_.resize(index + 1);
  Storage& storage = by_id_[index];
  if (storage.live) throw Error(ErrorKind::kProtocol, "storage ", index, " already exists");
  storage.live = true;
  storage.device = device;
  storage.size_bytes = size_bytes;
  return storage;
}

Storage& StorageTable::at(StorageId id) {
  const auto index = static_cast<std::size_t>(id);
  if (index >= by_id_.size() || !by_id_[index].live) {
    throw Error(ErrorKind::kValue, "this session has no storage ", index);
  }
  return by_id_[index];
}

void StorageTable::free(Storage& storage) {
  if (&storage == &by_id_.front()) return;
  if (storage.buffer) account(storage.device, -static_cast<std::int64_t>(storage.size_bytes));
  storage = {};
}

bool StorageTable::has_room(DeviceId device, std::uint64_t size_bytes) const {
  const std::uint64_t used = used_bytes_by_device_[static_cast<std::size_t>(device)];
  return limit_bytes_ == 0 || size_bytes <= limit_bytes_ - std::min(used, limit_bytes_);
}

void StorageTable::require_room(DeviceId device, std::uint64_t size_bytes) const {
  if (has_room(device, size_bytes)) return;
  const std::uint64_t used = used_bytes_by_device_[static_cast<std::size_t>(device)];
  throw Error(ErrorKind::kOutOfMemory, "out of memory: asked for ", format_bytes(size_bytes),
              " with ", format_bytes(used), " of your ", format_bytes(limit_bytes_),
              " in use; free tensors, use a smaller batch, or ask for a larger --memory");
}

void StorageTable::give_memory(Storage& storage, std::unique_ptr<Buffer> buffer) {
  storage.buffer = std::move(buffer);
  account(storage.device, static_cast<std::int64_t>(storage.size_bytes));
}

void StorageTable::provide_memory(Storage& storage) {
  if (!storage.buffer) storage.buffer = new_memory(storage.device, storage.size_bytes);
}

std::unique_ptr<Buffer> StorageTable::new_memory(DeviceId device, std::uint64_t size_bytes) {
  if (size_bytes == 0) return nullptr;
  require_room(device, size_bytes);
  std::unique_ptr<Buffer> buffer = backend_.allocate(device, size_bytes);
  account(device, static_cast<std::int64_t>(size_bytes));
  return buffer;
}

std::uint64_t StorageTable::used_bytes() const {
  return std::accumulate(used_bytes_by_device_.begin(), used_bytes_by_device_.end(),
                         std::uint64_t{0});
}

void StorageTable::account(DeviceId device, std::int64_t change_bytes) {
  used_bytes_by_device_[static_cast<std::size_t>(device)] += change_bytes;
}

}  // namespace teletensor::server
