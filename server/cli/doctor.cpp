#include "server/cli/doctor.h"

#include <iostream>

#include "server/worker/backends.h"
#include "shared/backends/nvidia_driver.h"
#include "shared/ops/call_writer.h"
#include "shared/ops/core/table.h"

namespace teletensor::server {
namespace {

// Prints what the check returns or throws.
template <class Check>
bool passes(std::string_view subject, const Check& check) {
  try {
    const std::string found = check();
    std::cout << "ok      " << subject << ": " << found << '\n' << std::flush;
    return true;
  } catch (const std::exception& error) {
    std::cout << "FAILED  " << subject << ": " << printable(error.what()) << '\n' << std::flush;
    return false;
  }
}

std::string describe_devices(const std::vector<DeviceName>& devices) {
  if (devices.front().kind == "cpu") return concat("cpu:", devices.size(), ", and no GPU");
  std::string text = concat("the NVIDIA driver supports CUDA ",
                            format_cuda_version(find_nvidia_driver()->cuda_version));
  for (const DeviceName& device : devices) {
    const GpuInfo& gpu = require_gpu(device.index);
    text += concat("\n        cuda:", device.index, " is ", printable(gpu.name), ", sm_",
                   gpu.architecture, ", with ", format_bytes(gpu.memory_bytes));
  }
  return text;
}

// An upload, a matrix product and a readback.
void try_device(Backend& backend, DeviceId device) {
  static constexpr std::array<float, 4> kMatrix = {1, 2, 3, 4};
  const Layout layout = contiguous_layout(DType::kF32, {2, 2});
  CallWriter writer("core::matmul", device, DType::kF32, false, 2);
  for (int i = 0; i < 2; ++i)
    writer.tensor({layout.dtype(), layout.sizes(), layout.strides()}, {}, {}, 0);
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

bool doctor(const std::vector<DeviceName>& wanted) {
  std::optional<Backends> backends;
  if (!passes("devices", [&] {
        return describe_devices(backends.emplace(BackendOptions{wanted}).devices());
      })) {
    return false;
  }
  bool well = true;
  for (const bool native : {true, false}) {
    for (std::size_t i = 0; backends && i < backends->devices().size(); ++i) {
      const DeviceName& name = backends->devices()[i];
      well &= passes(concat(native ? "C++" : "PyTorch", " clients on ", name.kind, ":", name.index),
                     [&] {
                       try_device(backends->choose(native), DeviceId(i));
                       return "an op runs";
                     });
    }
  }
  return well;
}

}  // namespace teletensor::server
