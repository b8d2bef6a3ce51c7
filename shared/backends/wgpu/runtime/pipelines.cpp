#include "shared/backends/wgpu/runtime/pipelines.h"

namespace teletensor::wgpu {
namespace {

constexpr std::size_t kMostPipelines = 4096;

}  // namespace

const Pipelines::Layout& Pipelines::layout_for(const std::string& accesses) {
  if (const auto known = layouts_.find(accesses); known != layouts_.end()) return known->second;
  std::vector<WGPUBindGroupLayoutEntry> entries(accesses.size() + 1);
  for (std::uint32_t i = 0; i < entries.size(); ++i) {
    const WGPUBufferBindingType type = i == 0 ? WGPUBufferBindingType_Uniform
                                       : accesses[i - 1] == 'w'
                                           ? WGPUBufferBindingType_Storage
                                           : WGPUBufferBindingType_ReadOnlyStorage;
    entries[i] = {.binding = i,
                  .visibility = WGPUShaderStage_Compute,
                  .buffer = {.type = type, .hasDynamicOffset = i == 0 ? 1U : 0U}};
  }
  const WGPUBindGroupLayoutDescriptor group{.entryCount = entries.size(),
                                            .entries = entries.data()};
  Layout layout;
  WGPUBindGroupLayout of_group = wgpuDeviceCreateBindGroupLayout(device_.get(), &group);
  layout.of_group.reset(of_group);
  const WGPUPipelineLayoutDescriptor whole{.bindGroupLayoutCount = 1,
                                           .bindGroupLayouts = &of_group};
  layout.of_pipeline.reset(wgpuDeviceCreatePipelineLayout(device_.get(), &whole));
  device_.check("lay out a shader's bindings");
  return layouts_.emplace(accesses, std::move(layout)).first->second;
}

std::shared_ptr<const Pipeline> Pipelines::find(const std::string& key, const std::string& accesses,
                                                const std::function<std::string()>& source) {
  if (const auto known = pipelines_.find(key); known != pipelines_.end()) return known->second;
  const Layout& layout = layout_for(accesses);
  const std::string text = source();
  const WGPUShaderSourceWGSL wgsl{{.sType = WGPUSType_ShaderSourceWGSL}, string_view_of(text)};
  const WGPUShaderModuleDescriptor module_descriptor{.nextInChain = &wgsl.chain};
  const Handle<WGPUShaderModule, wgpuShaderModuleRelease> module(
      wgpuDeviceCreateShaderModule(device_.get(), &module_descriptor));
  device_.check("compile a shader");
  const WGPUComputePipelineDescriptor descriptor{
      .layout = layout.of_pipeline.get(),
      .compute = {.module = module.get(), .entryPoint = string_view_of("main")}};
  auto pipeline = std::make_shared<Pipeline>();
  pipeline->handle.reset(wgpuDeviceCreateComputePipeline(device_.get(), &descriptor));
  pipeline->layout = layout.of_group.get();
  device_.check("compile a shader");
  if (pipelines_.size() == kMostPipelines) pipelines_.clear();
  return pipelines_[key] = std::move(pipeline);
}

}  // namespace teletensor::wgpu
