#include "client/python/device/devices.h"

#include <pthread.h>

#include <algorithm>
#include <limits>

#include "client/python/device/exiting.h"
#include "client/python/device/file_guard.h"
#include "client/python/device/profiling.h"
#include "client/python/device/python.h"
#include "client/python/device/rollback.h"
#include "client/python/device/stopwatch.h"
#include "client/python/device/upload_watch.h"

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

// Whoever waits for one server may be waiting for work that is still queued for another.
void block(const std::function<bool()>& wait_briefly) {
  if (device_count() > 1) {
    for (const auto& session : all_sessions()) session->stream().flush();
  }
  if (is_finishing()) return block_while_finishing(wait_briefly);
  before_waiting();
  const MarkedWait marked;
  Stopwatch::leave_out([&] {
    block_interruptibly([&] {
      limit_wait_for_file();
      UploadWatch::report_wait();
      return wait_briefly();
    });
  });
}

// Whatever ends a session is raised as an exception, and needs no line.
void tell_user(client::Event event, std::string_view message) {
  using enum client::Event;
  if (event == kWarning) warn_later(message);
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
      link, client::ConnectionOptions{.shares_failures = true,
                                      .notify = tell_user,
                                      .silence_limit = silence_limit,
                                      .blocker = block});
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

std::vector<std::shared_ptr<Device>> all_devices() {
  refuse_in_forked_child();
  const std::scoped_lock lock(table().mutex);
  return table().devices;
}

std::vector<std::shared_ptr<client::Connection>> all_sessions() {
  std::vector<std::shared_ptr<client::Connection>> sessions;
  for (const auto& device : forked ? decltype(all_devices())() : all_devices()) {
    if (device->id == DeviceId()) sessions.push_back(device->connection);
  }
  return sessions;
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

}  // namespace teletensor::device
