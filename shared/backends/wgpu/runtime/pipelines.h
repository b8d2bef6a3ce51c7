// Pipelines compiles shaders, and keeps them. Its Context's lock guards it.
#pragma once

#include <functional>
#include <unordered_map>

#include "shared/backends/wgpu/runtime/logical_device.h"

namespace teletensor::wgpu {

// Binding 0 of every shader is its parameters, which may take this much.
inline constexpr std::uint64_t kMostParameterBytes = 2048;

struct Pipeline {
  Handle<WGPUComputePipeline, wgpuComputePipelineRelease> handle;
  WGPUBindGroupLayout layout = nullptr;  // It lasts as long as the Pipelines.
};

class Pipelines {
 public:
  explicit Pipelines(LogicalDevice& device) : device_(device) {}

  // `key` tells shaders apart, and `source` makes the WGSL if the key is new. `accesses` has an
  // "r" or a "w" for each binding of storage.
  std::shared_ptr<const Pipeline> find(const std::string& key, const std::string& accesses,
                                       const std::function<std::string()>& source);

 private:
  struct Layout {
    Handle<WGPUBindGroupLayout, wgpuBindGroupLayoutRelease> of_group;
    Handle<WGPUPipelineLayout, wgpuPipelineLayoutRelease> of_pipeline;
  };

  const Layout& layout_for(const std::string& accesses);

  LogicalDevice& device_;
  std::unordered_map<std::string, Layout> layouts_;
  std::unordered_map<std::string, std::shared_ptr<const Pipeline>> pipelines_;
};

}  // namespace teletensor::wgpu
