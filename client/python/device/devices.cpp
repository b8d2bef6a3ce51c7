#include "client/python/device/devices.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>

#include <algorithm>
#include <limits>

#include "client/python/device/observer.h"
#include "client/python/device/python.h"
#include "client/python/device/stopwatch.h"

namespace teletensor::device {
namespace {

constexpr std::size_t kMaxDevices = std::numeric_limits<c10::DeviceIndex>::max();

bool forked = false;

struct Table {
  Table() {
    pthread_atfork(nullptr, nullptr, [] { forked = device_count() > 0; });
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<Device>> devices;
  std::atomic<c10::DeviceIndex> count = 0;
};

Table& table() {
  static auto* const shared = new Table;  // Tensors may outlive static objects.
  return *shared;
}

std::vector<std::shared_ptr<Device>> all_devices() {
  refuse_in_forked_child();
  const std::scoped_lock lock(table().mutex);
  return table().devices;
}

// Whoever waits for one server may be waiting for work that is still queued for another.
void block(const std::function<bool()>& wait_briefly) {
  if (device_count() > 1) {
    for (const auto& device : all_devices()) device->stream().flush();
  }
  block_interruptibly(wait_briefly);
}

// Whatever ends a session is raised as an exception, and needs no line.
void tell_user(client::Event event, std::string_view message) {
  using enum client::Event;
  if (event == kSilent || event == kRecovered || event == kNotice)
    tell_in_python(concat("teletensor: ", message, "\n"));
}

// Where `count` new devices go: in place of the link's own ended ones, else at the end, else in
// place of any that have ended.
std::size_t find_room(const std::vector<std::shared_ptr<Device>>& devices, const net::Link& link,
                      std::size_t count) {
  const auto ended_run = [&](bool same_link) {
    return std::ranges::search_n(devices, std::ptrdiff_t(count), true, {},
                                 [&](const auto& device) {
                                   return device->stream().ended() &&
                                          (!same_link || device->connection->link() == link);
                                 })
        .begin();
  };
  auto place = ended_run(true);
  if (place == devices.end() && devices.size() + count > kMaxDevices) place = ended_run(false);
  const auto index = static_cast<std::size_t>(place - devices.begin());
  if (index + count <= kMaxDevices) return index;
  throw Error(ErrorKind::kValue, "PyTorch allows ", kMaxDevices,
              " remote devices at a time; use fewer servers in one process");
}

void free_storage(void* context) {
  if (forked) return;
  const Stopwatch stopwatch;
  const std::unique_ptr<RemoteStorage> storage(static_cast<RemoteStorage*>(context));
  storage->device->allocated_bytes -= storage->size_bytes;
  storage->device->connection->stream().release(storage->id);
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
  const auto size = static_cast<std::int64_t>(size_bytes);
  const std::int64_t allocated = device.allocated_bytes += size;
  if (allocated > device.peak_allocated_bytes) device.peak_allocated_bytes = allocated;
  return {unmapped_address(size_bytes),
          new RemoteStorage{device.shared_from_this(), id, size, KnownValues(written)},
          free_storage, device.torch_device()};
}

c10::DataPtr own_blank(Device& device, std::size_t size_bytes) {
  const Stopwatch stopwatch;
  const StorageId id =
      size_bytes == 0 ? StorageId::kEmpty : device.stream().allocate(device.id, size_bytes);
  return own(device, id, size_bytes, /*written=*/false);
}

c10::Storage storage_of(c10::DataPtr data, std::size_t size_bytes) {
  return {c10::Storage::use_byte_size_t(), size_bytes, std::move(data), &allocator(),
          /*resizable=*/true};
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

  // A session that has ended has given all of its memory back already.
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    raising_in_python([] {
      for (const auto& device : all_devices()) {
        if (device->id == DeviceId() && device->protocol() >= 2 && !device->stream().ended())
          device->stream().trim_memory();
      }
    });
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    raising_in_python([&] {
      const std::shared_ptr<Device> device = device_at(index);
      device->peak_allocated_bytes = device->allocated_bytes.load();
      if (device->protocol() >= 2) device->stream().reset_peak_memory(device->id);
    });
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    return raising_in_python([&] {
      const std::shared_ptr<Device> device = device_at(index);
      c10::CachingDeviceAllocator::DeviceStats stats;
      for (auto* const each : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                               &stats.requested_bytes}) {
        each->front().current = device->allocated_bytes;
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

const std::shared_ptr<client::Connection>& Device::live_connection() const {
  refuse_in_forked_child();
  return connection;
}

c10::DeviceIndex connect(const net::Link& link,
                         std::optional<std::chrono::milliseconds> silence_limit) {
  for (const auto& device : all_devices()) {
    if (device->connection->link() == link && !device->stream().ended()) return device->index;
  }
  const auto connection = std::make_shared<client::Connection>(
      link, client::ConnectionOptions{
                .notify = tell_user, .silence_limit = silence_limit, .blocker = block});
  const std::size_t count = connection->devices().size();

  const std::scoped_lock lock(table().mutex);
  auto& devices = table().devices;
  const std::size_t first = find_room(devices, link, count);
  devices.resize(std::max(devices.size(), first + count));
  for (std::size_t i = 0; i < count; ++i) {
    Device& device = *(devices[first + i] = std::make_shared<Device>());
    device.connection = connection;
    device.id = DeviceId(i);
    device.index = static_cast<c10::DeviceIndex>(first + i);
  }
  table().count = static_cast<c10::DeviceIndex>(devices.size());
  return static_cast<c10::DeviceIndex>(first);
}

void close_all() {
  if (forked) return;
  for (const auto& device : all_devices()) device->connection->close();
}

c10::DeviceIndex device_count() { return table().count; }

std::shared_ptr<Device> device_at(c10::DeviceIndex index) {
  refuse_in_forked_child();
  if (index < 0) index = current_device();
  const std::scoped_lock lock(table().mutex);
  if (index < device_count()) return table().devices[index];
  throw Error(ErrorKind::kValue, "there is no device remote:", int{index}, ": ",
              int{device_count()},
              " are connected; teletensor.connect(link) returns the one to use");
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

bool in_forked_child() { return forked; }

void refuse_in_forked_child() {
  if (!forked) return;
  throw Error(ErrorKind::kUnsupported,
              "a forked process can't use remote devices; keep its tensors on the CPU, or start it "
              "with the 'spawn' method and connect there");
}

const RemoteStorage& remote_storage(const c10::Storage& storage) {
  if (const auto* const found = storage.data_ptr().cast_context<RemoteStorage>(free_storage)) {
    return *found;
  }
  throw Error(ErrorKind::kUnsupported,
              "this tensor's memory did not come from a teletensor server");
}

c10::Storage adopt_storage(Device& device, StorageId id, std::size_t size_bytes) {
  return storage_of(own(device, id, size_bytes, /*written=*/true), size_bytes);
}

c10::Storage allocate_storage(Device& device, std::size_t size_bytes) {
  return storage_of(own_blank(device, size_bytes), size_bytes);
}

c10::Allocator& allocator() {
  static auto* const shared = new RemoteAllocator;
  return *shared;
}

}  // namespace teletensor::device
