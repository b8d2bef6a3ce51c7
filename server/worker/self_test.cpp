#include "server/worker/self_test.h"

#include "shared/base/error.h"
#include "shared/ops/call_writer.h"
#include "shared/ops/core/table.h"

namespace teletensor::server {
namespace {

std::string describe_devices(const std::vector<DeviceName>& devices) {
  if (devices.front().kind == "cpu") return concat("cpu:", devices.size(), ", and no GPU");
  Plugin& plugin = load_plugin(devices.front().kind);
  std::string text = printable(plugin.describe_driver());
  for (const auto& [kind, index] : devices) {
    const DeviceInfo device = plugin.describe_device(index);
    text += concat("\n        ", kind, ":", index, " is ", printable(device.description));
    if (device.memory_bytes > 0) text += ", with " + format_bytes(device.memory_bytes);
  }
  return text;
}

// An upload, a matrix product and a readback.
void try_device(Backend& backend) {
  const DeviceId device{};
  static constexpr std::array<float, 4> kMatrix = {1, 2, 3, 4};
  const Layout layout = contiguous_layout(DType::kF32, {2, 2});
  CallWriter writer("core::matmul", device, DType::kF32, false, 2);
  for (int i = 0; i < 2; ++i) writer.tensor(layout.view(), {}, {}, 0);
  const Signature signature = Signature::decode(writer.signature({layout}));
  const std::unique_ptr<Buffer> input = backend.allocate(device, sizeof kMatrix);
  backend.write(*input, 0, {reinterpret_cast<const char*>(kMatrix.data()), sizeof kMatrix});
  Call call{{View{input.get()}, View{input.get()}}};
  backend.prepare(signature)->run(call);
  std::array<float, 4> square{};
  backend.read(*call.outputs.at(0), 0, {reinterpret_cast<char*>(square.data()), sizeof square});
  if (square != std::array<float, 4>{7, 10, 15, 22})
    throw Error(ErrorKind::kRuntime, "a matrix product came out wrong; don't use this device");
}

}  // namespace

void run_self_test(const Backends& backends, const ReportFinding& report) {
  report(Finding::kOk, "devices", describe_devices(backends.devices()));
  backends.run_checks(report);
  for (const bool native : {true, false}) {
    // The supervisor already knows of a missing PyTorch.
    if (!native && !backends.why_no_libtorch().empty()) return;
    for (const DeviceName& name : backends.devices()) {
      const std::string subject =
          concat(native ? "C++" : "PyTorch", " clients on ", name.kind, ":", name.index);
      try {
        const std::unique_ptr<Backend> backend = backends.make(native, {{name}});
        try_device(*backend);
        backend->try_libraries({});
        backend->release_cached_memory();
        report(Finding::kOk, subject, "an op runs");
      } catch (const std::exception&) {
        // A GPU that others have filled for now is not broken.
        const Error error = current_error();
        report(error.kind() == ErrorKind::kOutOfMemory ? Finding::kWarning : Finding::kFailed,
               subject, printable(error.what()));
      }
    }
  }
}

}  // namespace teletensor::server
