#include "server/worker/storage_table.h"

namespace teletensor::server {
namespace {

Storage& create_in(std::deque<Storage>& table, StorageId id, DeviceId device,
                   std::uint64_t size_bytes) {
  const auto index = static_cast<std::size_t>(id);
  if (index >= table.size()) table.resize(index + 1);
  Storage& storage = table[index];
  if (storage.live) throw Error(ErrorKind::kProtocol, "storage ", index, " already exists");
  storage.live = true;
  storage.device = device;
  storage.size_bytes = size_bytes;
  return storage;
}

}  // namespace

StorageTable::StorageTable(Backend& backend, const Quota& quota)
    : backend_(backend), quota_(quota), by_id_(1) {
  by_id_.front().live = true;
}

Storage& StorageTable::create(StorageId id, DeviceId device, std::uint64_t size_bytes) {
  return create_in(by_id_, id, device, size_bytes);
}

Storage& StorageTable::create_local(StorageId slot, DeviceId device, std::uint64_t size_bytes) {
  return create_in(locals_, slot, device, size_bytes);
}

Storage* StorageTable::find(StorageId id) {
  const auto index = static_cast<std::size_t>(id);
  return index < by_id_.size() && by_id_[index].live ? &by_id_[index] : nullptr;
}

Storage& StorageTable::at(StorageId id) {
  if (Storage* const storage = find(id)) return *storage;
  throw Error(ErrorKind::kValue, "this session has no storage ", std::size_t(id));
}

void StorageTable::free(Storage& storage) {
  if (&storage == &by_id_.front()) return;
  take_memory_back(storage);
  storage = {};
}

void StorageTable::take_memory_back(Storage& storage) {
  if (storage.buffer)
    quota_.account(storage.device, -static_cast<std::int64_t>(storage.size_bytes));
  storage.buffer = nullptr;
}

void StorageTable::give_memory(Storage& storage, std::unique_ptr<Buffer> buffer) {
  storage.buffer = std::move(buffer);
  quota_.account(storage.device, static_cast<std::int64_t>(storage.size_bytes));
}

void StorageTable::provide_memory(Storage& storage) {
  if (!storage.buffer) storage.buffer = new_memory(storage.device, storage.size_bytes);
}

std::unique_ptr<Buffer> StorageTable::new_memory(DeviceId device, std::uint64_t size_bytes) {
  if (size_bytes == 0) return nullptr;
  quota_.claim(device, size_bytes);
  std::unique_ptr<Buffer> buffer = backend_.allocate(device, size_bytes);
  quota_.account(device, static_cast<std::int64_t>(size_bytes));
  return buffer;
}

}  // namespace teletensor::server
