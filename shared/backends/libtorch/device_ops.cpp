#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <chrono>

#include "shared/backends/device_figures.h"
#include "shared/backends/libtorch/device_schema.h"
#include "shared/backends/libtorch/gpu_backend.h"

namespace teletensor::libtorch {
namespace {

at::Tensor read_clock(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
  const std::chrono::duration<double, std::milli> now =
      std::chrono::steady_clock::now().time_since_epoch();
  return at::scalar_tensor(now.count(), at::device(device).dtype(at::kDouble));
}

std::int64_t architecture(c10::Device device) {
  return device.is_cpu() ? 0 : gpu_plugin().describe_device(device.index()).architecture;
}

at::Tensor figures(c10::Device device, const std::vector<std::string>& names) {
  const Figures known = measure_device(
      device.is_cpu() ? DeviceName{"cpu"}
                      : DeviceName{std::string(kGpuKind), std::uint32_t(device.index())});
  std::vector<std::int64_t> values;
  values.reserve(names.size());
  for (const std::string& name : names)
    values.push_back(known.contains(name) ? known.at(name) : -1);
  return at::tensor(values, at::kLong).to(device);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(teletensor, library) {
  for (const char* schema : kDeviceSchemas) library.def(schema);
  library.impl("clock", c10::DispatchKey::CompositeExplicitAutograd, read_clock);
  library.impl("architecture", c10::DispatchKey::CompositeExplicitAutograd, architecture);
  library.impl("figures", c10::DispatchKey::CompositeExplicitAutograd, figures);
}

}  // namespace teletensor::libtorch
