// A LogicalDevice is this process's connection to an adapter. It turns WebGPU's reports of errors
// into exceptions. Its Context's lock guards it.
#pragma once

#include "shared/backends/wgpu/runtime/adapters.h"

namespace teletensor::wgpu {

// What plans and shaders must know of a device.
struct Traits {
  std::string name;  // Such as "wgpu:0".
  // A power of two, and the most that one buffer may hold and one binding may show.
  std::uint64_t page_bytes = 0;
  std::uint32_t most_bindings = 0;  // Of storage, in one dispatch.
  bool has_f64 = false;
  // Threads then work alone, since a barrier costs a software adapter dearly.
  bool is_tuned_for_software = false;
};

// With TELETENSOR_WGPU_FEATURES=off it has only what WebGPU promises of every adapter.
Traits traits_of(std::uint32_t index);

class LogicalDevice {
 public:
  explicit LogicalDevice(std::uint32_t index);
  LogicalDevice(const LogicalDevice&) = delete;
  LogicalDevice& operator=(const LogicalDevice&) = delete;

  WGPUDevice get() const { return handle_; }
  const Traits& traits() const { return traits_; }

  // Throws if the device is lost, or a call since the last check has failed.
  void check(std::string_view action);
  // The same, for calls that carry earlier ops. Those have been taken as done, so their failure
  // loses the device.
  void check_work(std::string_view action);

 private:
  struct Failure {
    WGPUErrorType type;
    std::string message;
  };

  Traits traits_;
  WGPUDevice handle_ = nullptr;  // It lasts as long as the process.
  std::optional<Failure> failure_;
  std::optional<std::string> loss_;
};

}  // namespace teletensor::wgpu
