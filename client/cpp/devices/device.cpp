// The devices in this process, and what all devices share.

#include <map>

#include "client/cpp/devices/remote.h"
#include "shared/backends/capture/capture_backend.h"
#include "shared/backends/device_list.h"
#include "shared/backends/host/host_backend.h"
#include "shared/backends/plugin.h"

namespace teletensor {

using namespace detail;

namespace {

// Each is made once, and never destroyed: a tensor may outlive any static object.
Device local_device(DeviceKind kind, const std::string& name,
                    const std::function<std::unique_ptr<Backend>()>& make) {
  struct Registry {
    std::mutex mutex;
    std::map<std::string, DevicePointer> by_name;
  };
  static Registry& registry = *new Registry;
  const std::scoped_lock lock(registry.mutex);
  auto found = registry.by_name.find(name);
  if (found == registry.by_name.end())
    found = registry.by_name.emplace(name, std::make_shared<DeviceState>(kind, name, make())).first;
  return Internals::make(found->second);
}

}  // namespace

Device Device::host() {
  return local_device(DeviceKind::kHost, "host",
                      [] { return std::make_unique<host::HostBackend>(); });
}

Device Device::cpu(unsigned index) {
  return local_device(DeviceKind::kCpu, index == 0 ? "cpu" : concat("cpu:", index),
                      [] { return load_plugin("cpu").make_backend({}); });
}

Device Device::cuda(unsigned index) { return plugin("cuda", index); }
Device Device::rocm(unsigned index) { return plugin("rocm", index); }
Device Device::wgpu(unsigned index) { return plugin("wgpu", index); }

Device Device::libtorch(std::string_view where) {
  const std::string typed = lowercase(strip_pasted(where));
  const std::vector<DeviceName> names =
      typed == "cpu" || typed.starts_with("cuda") || typed.starts_with("rocm")
          ? parse_devices(typed)
          : std::vector<DeviceName>();
  if (names.size() != 1 || names[0].index == kEveryDevice)
    throw Error(ErrorKind::kValue, "'", printable(where),
                "' is not a LibTorch device; write cpu, cuda:N or rocm:N");
  const std::string name =
      typed == "cpu" ? "libtorch:cpu" : concat("libtorch:", names[0].kind, ":", names[0].index);
  return local_device(DeviceKind::kLibTorch, name,
                      [&] { return load_plugin("libtorch").make_backend({names}); });
}

Device Device::plugin(std::string_view name, unsigned index) {
  const std::string typed = lowercase(strip_pasted(name));
  if (!is_plugin_name(typed)) {
    throw Error(ErrorKind::kValue, "'", printable(name),
                "' is not a backend's name, which has only letters, digits and _");
  }
  const DeviceKind kind = typed == "cuda"   ? DeviceKind::kCuda
                          : typed == "rocm" ? DeviceKind::kRocm
                          : typed == "wgpu" ? DeviceKind::kWgpu
                                            : DeviceKind::kPlugin;
  return local_device(kind, concat(typed, ":", index), [&] {
    return load_plugin(typed).make_backend({choose_devices({{typed, index}})});
  });
}

Device Device::capture() {
  static std::atomic<std::uint64_t> count = 0;
  return Internals::make(
      std::make_shared<DeviceState>(DeviceKind::kCapture, concat("capture:", count++),
                                    std::make_shared<capture::CaptureBackend>()));
}

DeviceKind Device::kind() const { return state_->kind; }
const std::string& Device::name() const { return state_->name; }

Device Device::with_autodiff(autodiff::Context context) const {
  if (kind() == DeviceKind::kCapture && context.is_enabled()) {
    throw Error(ErrorKind::kUnsupported,
                "a Capture device can't have autodiff; train on a device that executes");
  }
  return {state_, std::move(context)};
}

void Device::synchronize() const {
  check_limits();
  state_->backend->synchronize();
}

void Device::close() const {
  if (kind() == DeviceKind::kRemote) connection_of(*state_)->close();
}

DeviceStats Device::stats() const {
  const client::Stats link =
      kind() == DeviceKind::kRemote ? connection_of(*state_)->stats() : client::Stats();
  return {state_->memory_bytes, state_->peak_memory_bytes, link.ops,
          link.round_trips,     link.bytes_sent,           link.bytes_received};
}

void Device::reset_peak_memory() const { state_->peak_memory_bytes = state_->memory_bytes.load(); }

}  // namespace teletensor
