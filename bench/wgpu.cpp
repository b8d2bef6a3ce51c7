// One side of bench/webgpu.py: a workload on the wgpu device, or bare dispatches through WebGPU. It
// says when it is ready, and then runs a trial for each line of input.
//
//   wgpu-bench WORKLOAD CALLS SHAPE...

#include <chrono>
#include <ctime>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "shared/backends/wgpu/runtime/logical_device.h"
#include "teletensor/teletensor.h"

namespace tt = teletensor;

namespace {

using Inputs = const std::vector<tt::Tensor>&;
using Trial = std::function<nlohmann::json()>;

// The same values as in bench/tinygrad_peer.py.
tt::Tensor input_of(const tt::Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  const tt::Tensor values = tt::remainder(tt::arange(count, tt::Device::host()) * 37, 101);
  return ((values - 40) / 50).reshape(shape).to_device(tt::Device::wgpu());
}

tt::Tensor compute(const std::string& workload, Inputs in) {
  static const std::map<std::string, tt::Tensor (*)(Inputs)> kWorkloads = {
      {"matmul", [](Inputs x) { return tt::matmul(x[0], x[1]); }},
      {"linear", [](Inputs x) { return tt::matmul(x[0], x[1].transpose()); }},
      {"softmax", [](Inputs x) { return tt::softmax(x[0]); }},
      {"layer_norm", [](Inputs x) { return tt::layer_norm(x[0], x[1], x[2]); }},
      {"add", [](Inputs x) { return x[0] + x[1]; }},
      {"gelu", [](Inputs x) { return tt::gelu_tanh(x[0]); }},
      {"sum", [](Inputs x) { return tt::sum(x[0]); }},
      {"sum_rows", [](Inputs x) { return tt::sum(x[0], {1}); }},
      {"sum_columns", [](Inputs x) { return tt::sum(x[0], {0}); }}};
  return kWorkloads.at(workload)(in);
}

Trial kernel_trial(const std::string& workload, int calls, Inputs inputs) {
  return [=] {
    const auto start = std::chrono::steady_clock::now();
    tt::Tensor result;
    for (int i = 0; i < calls; ++i) result = compute(workload, inputs);
    result.device().synchronize();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    const tt::Tensor flat = result.reshape({-1});
    const tt::Tensor some = flat[tt::Slice(0, {}, (flat.numel() + 6) / 7)];
    return nlohmann::json{{"seconds", taken.count() / calls}, {"result", some.to_vector<float>()}};
  };
}

// The device's own threads are left out, since a GPU would have none.
double host_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return double(now.tv_sec) + (double(now.tv_nsec) * 1e-9);
}

Trial small_op_trial(int calls) {
  return [calls] {
    tt::Tensor x = tt::zeros({16}, tt::Device::wgpu());
    const double start = host_seconds();
    for (int i = 0; i < calls; ++i) x = x + 1;
    x.device().synchronize();
    const double taken = host_seconds() - start;
    return nlohmann::json{{"seconds", taken / calls}, {"result", {x[0].item<float>()}}};
  };
}

// The same chain with the least that WebGPU needs: all is made beforehand, and there are no
// parameters.
class BareDispatches {
 public:
  BareDispatches() {
    const WGPUShaderSourceWGSL source{
        {.sType = WGPUSType_ShaderSourceWGSL},
        tt::wgpu::string_view_of(
            "@group(0) @binding(0) var<storage, read> x: array<f32>;"
            "@group(0) @binding(1) var<storage, read_write> y: array<f32>;"
            "@compute @workgroup_size(16) fn main(@builtin(local_invocation_index) i: u32) {"
            "  y[i] = x[i] + 1.0; }")};
    const WGPUShaderModuleDescriptor module{.nextInChain = &source.chain};
    const WGPUComputePipelineDescriptor pipeline{
        .compute = {.module = wgpuDeviceCreateShaderModule(device_.get(), &module),
                    .entryPoint = tt::wgpu::string_view_of("main")}};
    pipeline_ = wgpuDeviceCreateComputePipeline(device_.get(), &pipeline);
    const WGPUBufferDescriptor buffer{.usage = WGPUBufferUsage_Storage, .size = 64};
    const std::array buffers = {wgpuDeviceCreateBuffer(device_.get(), &buffer),
                                wgpuDeviceCreateBuffer(device_.get(), &buffer)};
    for (std::size_t i = 0; i < 2; ++i) {
      const std::array<WGPUBindGroupEntry, 2> entries = {
          {{.binding = 0, .buffer = buffers[i], .size = 64},
           {.binding = 1, .buffer = buffers[1 - i], .size = 64}}};
      const WGPUBindGroupDescriptor group{
          .layout = wgpuComputePipelineGetBindGroupLayout(pipeline_, 0),
          .entryCount = entries.size(),
          .entries = entries.data()};
      groups_[i] = wgpuDeviceCreateBindGroup(device_.get(), &group);
    }
  }

  nlohmann::json trial(int calls) {
    constexpr int kPerSubmission = 128;
    const double start = host_seconds();
    for (int done = 0; done < calls; done += kPerSubmission)
      submit(std::min(kPerSubmission, calls - done));
    wgpuDevicePoll(device_.get(), 1, nullptr);
    device_.check("dispatch");
    return {{"seconds", (host_seconds() - start) / calls}, {"result", {calls}}};
  }

 private:
  void submit(int count) {
    WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(device_.get(), nullptr);
    WGPUComputePassEncoder pass = wgpuCommandEncoderBeginComputePass(encoder, nullptr);
    for (int i = 0; i < count; ++i) {
      wgpuComputePassEncoderSetPipeline(pass, pipeline_);
      wgpuComputePassEncoderSetBindGroup(pass, 0, groups_[i % 2], 0, nullptr);
      wgpuComputePassEncoderDispatchWorkgroups(pass, 1, 1, 1);
    }
    wgpuComputePassEncoderEnd(pass);
    wgpuComputePassEncoderRelease(pass);
    WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder, nullptr);
    wgpuQueueSubmit(queue_, 1, &commands);
    wgpuCommandBufferRelease(commands);
    wgpuCommandEncoderRelease(encoder);
  }

  tt::wgpu::LogicalDevice device_{0};
  WGPUQueue queue_ = wgpuDeviceGetQueue(device_.get());
  WGPUComputePipeline pipeline_ = nullptr;
  std::array<WGPUBindGroup, 2> groups_{};
};

Trial trial_for(const std::vector<std::string>& words) {
  const int calls = std::stoi(words.at(1));
  if (words[0] == "small_op") return small_op_trial(calls);
  if (words[0] == "bare")
    return [calls, bare = std::make_shared<BareDispatches>()] { return bare->trial(calls); };
  std::vector<tt::Tensor> inputs;
  for (std::size_t i = 2; i < words.size(); ++i)
    inputs.push_back(input_of(nlohmann::json::parse(words[i]).get<tt::Shape>()));
  return kernel_trial(words[0], calls, inputs);
}

}  // namespace

int main(int count, char** words) {
  const Trial trial = trial_for({words + 1, words + count});
  std::cout << "ready\n" << std::flush;
  for (std::string line; std::getline(std::cin, line);) std::cout << trial() << '\n' << std::flush;
}
