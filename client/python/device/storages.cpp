#include "client/python/device/storages.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "client/python/device/memory_events.h"
#include "client/python/device/observer.h"
#include "client/python/device/python.h"
#include "client/python/device/stopwatch.h"

namespace teletensor::device {
namespace {

using Slot = StorageSlots::Slot;

// The context of a storage that PyTorch has made from an address within one of ours.
struct Alias {
  RemoteStorage storage;
  c10::DataPtr original;
};

void free_alias(void* context) { delete static_cast<Alias*>(context); }

void free_storage(void* context) {
  if (in_forked_child()) return;
  const Stopwatch stopwatch;
  auto* const slot = static_cast<Slot*>(context);
  const std::shared_ptr<Device> device = slot->storage().device;
  const StorageId id = slot->storage().id(Access::kOverwrite);
  device->account().add(-slot->storage().size_bytes);
  if (wants_memory_events.load(std::memory_order_relaxed))
    note_memory(*device, slot->begin, -slot->storage().size_bytes);
  slot->begin.store(nullptr, std::memory_order_release);
  slot->held.reset();
  if (id == StorageId::kEmpty) delete slot;
  device->connection->stream().release(id);
}

// Libraries tell storages apart by their addresses, so each gets a range of its own. No process
// can map these addresses, so native code that wrongly reads one faults instead of misreading.
void* unmapped_address(std::size_t size_bytes) {
  constexpr std::uintptr_t kFirst = std::uintptr_t{1} << 62;
  constexpr std::uintptr_t kAlignment = 256;
  static std::atomic<std::uintptr_t> next = 0;
  if (size_bytes == 0) return nullptr;
  const std::uintptr_t offset = next.fetch_add((size_bytes + kAlignment) & ~(kAlignment - 1));
  return reinterpret_cast<void*>(kFirst + (offset % kFirst));  // NOLINT(*-int-to-ptr)
}

c10::DataPtr own(Device& device, StorageId id, std::size_t size_bytes, bool written) {
  device.account().add(std::int64_t(size_bytes));
  auto* const address = static_cast<char*>(unmapped_address(size_bytes));
  // All storages of no bytes have one id.
  Slot& slot = id == StorageId::kEmpty ? *new Slot : device.storages[id];
  slot.held.emplace(device.shared_from_this(), id, std::int64_t(size_bytes),
                    device.connection->stream().last_fallible(), written);
  slot.end.store(address + size_bytes, std::memory_order_release);
  slot.begin.store(address, std::memory_order_release);
  c10::DataPtr data(address, &slot, free_storage, device.torch_device());
  if (wants_memory_events.load(std::memory_order_relaxed))
    note_memory(device, address, std::int64_t(size_bytes));
  return data;
}

c10::DataPtr own_blank(Device& device, std::size_t size_bytes) {
  const Stopwatch stopwatch;
  if (size_bytes == 0) return own(device, StorageId::kEmpty, 0, /*written=*/false);
  make_room(device, std::int64_t(size_bytes));
  c10::DataPtr data =
      own(device, device.stream().allocate(device.id, size_bytes), size_bytes, /*written=*/false);
  confirm_room(device);
  return data;
}

c10::Storage storage_of(c10::DataPtr data, std::size_t size_bytes) {
  return {c10::Storage::use_byte_size_t(), size_bytes, std::move(data), &allocator(),
          /*resizable=*/true};
}

// Pickling and DLPack wrap a tensor's address in a new storage, as they would a CUDA tensor's.
const RemoteStorage& adopt_alias(const c10::Storage& storage) {
  refuse_in_forked_child();
  const std::shared_ptr<Device> named = device_at(storage.device().index());
  const auto* const address = static_cast<const char*>(storage.data());
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (const auto* const known = storage.data_ptr().cast_context<Alias>(free_alias))
    return known->storage;
  const Slot* const found = named->storages.find(address, address + storage.nbytes());
  Alias* alias = nullptr;
  if (storage.nbytes() == 0) {
    alias = new Alias{{named, StorageId::kEmpty, 0, 0, /*written=*/true}};
  } else if (found != nullptr) {
    const RemoteStorage& entire = found->storage();
    const StorageId id = entire.id(Access::kUpdate);  // It may be changed through the alias.
    alias = new Alias{{entire.device, id, entire.size_bytes, entire.born_at, /*written=*/true}};
    alias->storage.start_bytes = address - found->begin.load();
  } else {
    throw Error(ErrorKind::kUnsupported,
                "this tensor's memory did not come from a teletensor server");
  }
  alias->original =
      storage.set_data_ptr({storage.mutable_data(), alias, free_alias, storage.device()});
  return alias->storage;
}

client::Stream::Memory ask_for_memory(const Device& device) {
  client::Stream::Memory memory{};
  observed("memory", device, 0, [&] { memory = device.stream().memory(device.id); });
  return memory;
}

// The reserved figures are the server's, and the others are those of this process's tensors.
struct RemoteAllocator final : c10::DeviceAllocator {
  bool initialized() override { return device_count() > 0; }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (const auto& session : all_sessions()) session->stream().trim_memory();
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    raising_in_python([&] {
      const std::shared_ptr<Device> device = device_at(index);
      device->peak_allocated_bytes = device->allocated_bytes();
      device->stream().send(instruction::ResetPeak{device->id});
    });
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    return raising_in_python([&] {
      const std::shared_ptr<Device> device = device_at(index);
      c10::CachingDeviceAllocator::DeviceStats stats;
      for (auto* const each : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                               &stats.requested_bytes}) {
        each->front().current = device->allocated_bytes();
        each->front().peak = device->peak_allocated_bytes;
      }
      if (device->protocol() < 2) return stats;
      const client::Stream::Memory memory = ask_for_memory(*device);
      stats.reserved_bytes.front().current = std::int64_t(memory.reserved_bytes);
      stats.reserved_bytes.front().peak = std::int64_t(memory.peak_reserved_bytes);
      return stats;
    });
  }

  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const auto memory = raising_in_python([&] { return ask_for_memory(*device_at(index)); });
    return {memory.free_bytes, memory.total_bytes};
  }

  c10::DataPtr allocate(std::size_t size_bytes) override {
    return raising_in_python([&] { return own_blank(*device_at(-1), size_bytes); });
  }

  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*count*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "remote tensors can't be cloned lazily; use clone()");
  }
};

}  // namespace

const RemoteStorage* find_own_storage(const c10::Storage& storage) {
  if (!storage) return nullptr;
  // The usual accessor throws for a fake tensor's storage.
  const c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const auto* const slot = data.cast_context<Slot>(free_storage);
  return slot != nullptr ? &slot->storage() : nullptr;
}

const RemoteStorage& remote_storage(const c10::Storage& storage) {
  const RemoteStorage* const own = find_own_storage(storage);
  return own != nullptr ? *own : adopt_alias(storage);
}

std::uint64_t offset_bytes(const at::Tensor& tensor) {
  return remote_storage(tensor.storage()).start_bytes +
         (tensor.storage_offset() * tensor.itemsize());
}

c10::Storage adopt_storage(Device& device, StorageId id, std::size_t size_bytes) {
  return storage_of(own(device, id, size_bytes, /*written=*/true), size_bytes);
}

c10::Storage allocate_storage(Device& device, std::size_t size_bytes) {
  return storage_of(own_blank(device, size_bytes), size_bytes);
}

void make_room(Device& device, std::int64_t size_bytes) {
  if (size_bytes > device.cap_bytes - device.allocated_bytes()) {
    throw Error(ErrorKind::kOutOfMemory, "out of memory: asked for ", format_bytes(size_bytes),
                " with ", format_bytes(device.allocated_bytes()), " in use, of the ",
                format_bytes(device.cap_bytes), " that set_per_process_memory_fraction allows");
  }
  client::UndoLog& log = device.connection->undo_log();
  if (log.is_empty() || device.account().has_room(size_bytes)) return;
  observed("room", device, 0, [&] { device.stream().confirm(); });
  log.update();
}

void confirm_room(Device& device) {
  if (!device.account().has_room(0))
    observed("room", device, 0, [&] { device.stream().confirm_allocation(device.id); });
  const std::int64_t allocated = device.allocated_bytes();
  if (allocated > device.peak_allocated_bytes) device.peak_allocated_bytes = allocated;
}

c10::Allocator& allocator() {
  static auto* const shared = new RemoteAllocator;
  return *shared;
}

}  // namespace teletensor::device
