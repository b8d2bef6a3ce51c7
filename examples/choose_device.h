// This gives the device that an example's command line names.
#pragma once

#include <teletensor/teletensor.h>

namespace example {

inline constexpr const char* kDeviceHelp =
    "DEVICE is cpu, cuda, rocm, wgpu, host, libtorch, remote (which uses $TELETENSOR_SERVER) or a "
    "link\n";

inline teletensor::Device choose_device(std::string_view name) {
  using teletensor::Device;
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  if (name == "rocm") return Device::rocm();
  if (name == "wgpu") return Device::wgpu();
  if (name == "host") return Device::host();
  if (name == "libtorch") return Device::libtorch();
  if (name == "remote") return Device::remote();
  if (name.find("://") != std::string_view::npos) return Device::remote(name);
  throw teletensor::Error(
      teletensor::ErrorKind::kValue,
      "there is no such device; use cpu, cuda, rocm, wgpu, host, libtorch, remote or a link");
}

}  // namespace example
