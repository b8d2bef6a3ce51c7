#include "client/python/device/runtime.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "client/python/device/attention.h"
#include "client/python/device/autocast.h"
#include "client/python/device/composites.h"
#include "client/python/device/copy.h"
#include "client/python/device/devices.h"
#include "client/python/device/event.h"
#include "client/python/device/forward.h"
#include "client/python/device/generator.h"
#include "client/python/device/graph.h"
#include "client/python/device/local_backward.h"
#include "client/python/device/local_ops.h"
#include "client/python/device/normalization.h"
#include "client/python/device/pinned.h"
#include "client/python/device/python.h"
#include "client/python/device/rnn.h"
#include "client/python/device/sparse.h"
#include "client/python/device/storages.h"
#include "shared/backends/libtorch/device_schema.h"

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
    if (shares_one_stream()) device = {kRemote, 0};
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

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    const bool is_timed = (unsigned(flag) & 1U) != 0;  // The bit's name depends on torch's version.
    auto* const recorded =
        raising_in_python([&] { return new Event(device_at(stream.device_index()), is_timed); });
    delete static_cast<Event*>(std::exchange(*event, recorded));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) raising_in_python([&] { static_cast<Event*>(event)->wait(); });
  }
  bool queryEvent(void* event) const override {
    return event == nullptr ||
           raising_in_python([&] { return static_cast<Event*>(event)->has_happened(); });
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    return static_cast<Event*>(start)->milliseconds_until(*static_cast<Event*>(end));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return raising_in_python(
        [&] { return Event(device_at(stream.device_index()), false).has_happened(); });
  }

  // Older versions of PyTorch have no such method to override.
#ifdef __clang__
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif
  // NOLINTNEXTLINE(*-use-override)
  virtual bool isStreamCapturing(const c10::Stream& /*stream*/) const {
    return client::Capture::current() != nullptr;
  }

  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    raising_in_python([&] { synchronize(*device_at(index)); });
  }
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

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size_bytes) const override {
    resize_storage(storage, size_bytes);
  }
};

at::Tensor clock_shape(c10::Device /*device*/) { return at::detail::empty_meta({}, at::kDouble); }

at::Tensor figures_shape(c10::Device /*device*/, const std::vector<std::string>& names) {
  return at::detail::empty_meta({std::ssize(names)}, at::kLong);
}

}  // namespace

void install() {
  // These are never destroyed, since tensors may be used until the very end.
  c10::impl::DeviceGuardImplRegistrar(kRemote, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kRemote, &allocator());
  at::setHostAllocator(kRemote, &pinned_allocator());
  register_graph();
  static auto* const libraries = new std::deque<torch::Library>;
  const auto library = [](const char* name, std::optional<c10::DispatchKey> key) -> auto& {
    return libraries->emplace_back(key ? torch::Library::IMPL : torch::Library::DEF, name, key,
                                   __FILE__, __LINE__);
  };
  using enum c10::DispatchKey;
  torch::Library& aten = library("aten", PrivateUse1);
  torch::Library& own = library("teletensor", std::nullopt);
  register_local_ops(aten);
  register_copies(aten);
  register_attention(aten, own);
  torch::Library& autograd = library("aten", AutogradPrivateUse1);
  register_normalization(aten, autograd);
  register_rnn(aten, autograd, own);
  register_composites(aten);
  register_sparse_kernels(aten, library("aten", SparsePrivateUse1),
                          library("aten", SparseCsrPrivateUse1));
  register_forwarded_ops(aten, library("_", PrivateUse1));
  register_autocast(library("aten", AutocastPrivateUse1), library("_", AutocastPrivateUse1));
  for (const c10::DispatchKey key : {AutogradCUDA, AutogradMPS, AutogradXPU})
    register_local_backward(library("aten", key));
  for (const char* schema : libtorch::kDeviceSchemas) own.def(schema);
  own.impl("clock", Meta, TORCH_FN(clock_shape));
  own.impl("figures", Meta, TORCH_FN(figures_shape));
  for (const c10::DispatchKey key :
       {SparsePrivateUse1, SparseCsrPrivateUse1, NestedTensorPrivateUse1, QuantizedPrivateUse1})
    library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<run_or_refuse_layout>());
}

}  // namespace teletensor::device
