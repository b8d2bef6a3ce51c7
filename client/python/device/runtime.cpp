#include "client/python/device/runtime.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <unordered_set>

#include "client/python/device/attention.h"
#include "client/python/device/copy.h"
#include "client/python/device/devices.h"
#include "client/python/device/forward.h"
#include "client/python/device/generator.h"
#include "client/python/device/local_ops.h"
#include "client/python/device/python.h"

namespace teletensor::device {
namespace {

// Autograd makes a thread for each device at the process's first backward pass, and asserts on a
// device that appears later. So a thread that touches a remote device runs its own backward passes,
// which also lets Ctrl-C reach them. Autograd asks for a node's stream before it queues the node.
void keep_backward_on_this_thread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

// A session has one stream, so every event is in order with all that follows it.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kRemote; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {kRemote, current_device()}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device() = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    keep_backward_on_this_thread();
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    keep_backward_on_this_thread();
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return getStream(stream.device());
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStream(device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getStream(device);
  }

  // An event is the index of the device that it was recorded on.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new c10::DeviceIndex(stream.device_index());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<c10::DeviceIndex*>(event);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) synchronizeDevice(*static_cast<c10::DeviceIndex*>(event));
  }

  // Asking would take a round trip too, so these wait.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    raising_in_python([&] { device_at(index)->stream().synchronize(); });
  }
};

// Pinning does nothing for a network transfer, but PyTorch checks that what it has pinned is so.
class PinnedAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors may be used until the very end.
  static PinnedAllocator& shared() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size_bytes) override {
    void* const data = c10::alloc_cpu(size_bytes);
    const std::scoped_lock lock(mutex_);
    if (data != nullptr) blocks_.insert(data);
    return {data, data, release, at::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }

  bool owns(const void* data) {
    const std::scoped_lock lock(mutex_);
    return blocks_.contains(data);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(shared().mutex_);
    shared().blocks_.erase(data);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> blocks_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index < device_count(); }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::shared(); }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::shared().owns(data); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size_bytes) const override {
    resize_storage(storage, size_bytes);
  }
};

}  // namespace

void install() {
  // These are never destroyed, since tensors may be used until the very end.
  c10::impl::DeviceGuardImplRegistrar(kRemote, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kRemote, &allocator());
  const auto library = [](torch::Library::Kind kind, const char* name,
                          std::optional<c10::DispatchKey> key) {
    return new torch::Library(kind, name, key, __FILE__, __LINE__);
  };
  static auto* const aten = library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1);
  static auto* const fallback = library(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1);
  static auto* const own = library(torch::Library::DEF, "teletensor", std::nullopt);
  register_local_ops(*aten);
  register_copies(*aten);
  register_attention(*aten, *own);
  register_forwarded_ops(*aten, *fallback);
}

}  // namespace teletensor::device
