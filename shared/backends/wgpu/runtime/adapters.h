// An adapter is WebGPU's word for a GPU with its driver. Any thread may call these.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shared/backends/wgpu/runtime/handle.h"

namespace teletensor::wgpu {

struct Adapter {
  WGPUAdapter handle = nullptr;  // It lasts as long as the process.
  std::string name;
  std::string driver;
  WGPUAdapterType type = WGPUAdapterType_Unknown;

  // Whether it computes on the processor, as Mesa's lavapipe does.
  bool is_software() const { return type == WGPUAdapterType_CPU; }
};

// Discrete GPUs come first. Software adapters are listed only on a machine that has no other.
const std::vector<Adapter>& adapters();

// Throws, with the remedy, if there is no such adapter.
const Adapter& require_adapter(std::uint32_t index);

// The file of Vulkan's loader, which this loads. It starts no thread.
std::optional<std::string> find_vulkan_loader();

}  // namespace teletensor::wgpu
