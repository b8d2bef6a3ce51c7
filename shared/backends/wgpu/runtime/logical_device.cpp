#include "shared/backends/wgpu/runtime/logical_device.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <utility>

#include "shared/base/error.h"

namespace teletensor::wgpu {
namespace {

// An element's position in a page, and its tensor's own index, must add up within 32 bits.
constexpr std::uint64_t kMostPageBytes = std::uint64_t{1} << 30;
constexpr std::uint64_t kPromisedPageBytes = std::uint64_t{128} << 20;
constexpr std::uint32_t kPromisedBindings = 8;

// Doubles are taken apart as 64-bit integers.
const std::array kFeaturesForDoubles = {WGPUFeatureName(WGPUNativeFeature_ShaderF64),
                                        WGPUFeatureName(WGPUNativeFeature_ShaderInt64)};

bool uses_features() {
  const char* const text = std::getenv("TELETENSOR_WGPU_FEATURES");
  const std::string typed = lowercase(strip_pasted(text != nullptr ? text : ""));
  if (typed.empty() || typed == "on" || typed == "1") return true;
  if (typed == "off" || typed == "0") return false;
  throw Error(ErrorKind::kValue, "TELETENSOR_WGPU_FEATURES is '", printable(typed),
              "'; set it to on or off");
}

WGPULimits limits_of(const Adapter& adapter) {
  WGPULimits limits{};
  wgpuAdapterGetLimits(adapter.handle, &limits);
  return limits;
}

}  // namespace

Traits traits_of(std::uint32_t index) {
  const Adapter& adapter = require_adapter(index);
  const std::string name = concat("wgpu:", index);
  if (!uses_features()) return {name, kPromisedPageBytes, kPromisedBindings};
  const WGPULimits limits = limits_of(adapter);
  const auto has = [&](WGPUFeatureName feature) {
    return wgpuAdapterHasFeature(adapter.handle, feature) != 0;
  };
  return {name,
          std::bit_floor(
              std::min({limits.maxBufferSize, limits.maxStorageBufferBindingSize, kMostPageBytes})),
          limits.maxStorageBuffersPerShaderStage, std::ranges::all_of(kFeaturesForDoubles, has),
          adapter.is_software()};
}

LogicalDevice::LogicalDevice(std::uint32_t index) : traits_(traits_of(index)) {
  const Adapter& adapter = require_adapter(index);
  const WGPULimits limits = limits_of(adapter);
  const auto on_loss = [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView message,
                          void* self, void*) {
    static_cast<LogicalDevice*>(self)->loss_ = printable(view_of(message));
  };
  // Without this the library would end the process.
  const auto on_error = [](const WGPUDevice*, WGPUErrorType type, WGPUStringView message,
                           void* self, void*) {
    std::optional<Failure>& failure = static_cast<LogicalDevice*>(self)->failure_;
    if (!failure) failure = {type, printable(view_of(message))};
  };
  const WGPUDeviceDescriptor descriptor{
      .requiredFeatureCount = traits_.has_f64 ? kFeaturesForDoubles.size() : 0,
      .requiredFeatures = kFeaturesForDoubles.data(),
      .requiredLimits = uses_features() ? &limits : nullptr,
      .deviceLostCallbackInfo = {nullptr, WGPUCallbackMode_AllowSpontaneous, on_loss, this},
      .uncapturedErrorCallbackInfo = {nullptr, on_error, this}};
  // wgpu-native answers before it returns.
  const auto on_answer = [](WGPURequestDeviceStatus status, WGPUDevice device,
                            WGPUStringView message, void* self, void*) {
    auto& own = *static_cast<LogicalDevice*>(self);
    own.handle_ = device;
    if (status != WGPURequestDeviceStatus_Success)
      own.failure_ = {WGPUErrorType_Internal, printable(view_of(message))};
  };
  wgpuAdapterRequestDevice(adapter.handle, &descriptor,
                           {nullptr, WGPUCallbackMode_AllowSpontaneous, on_answer, this});
  check("open its adapter");
}

void LogicalDevice::check(std::string_view action) {
  if (loss_) {
    throw Error(ErrorKind::kSessionEnded, traits_.name, " is lost, with its tensors: ", *loss_,
                "; start the program again");
  }
  const std::optional<Failure> failure = std::exchange(failure_, std::nullopt);
  if (!failure) return;
  throw Error(
      failure->type == WGPUErrorType_OutOfMemory ? ErrorKind::kOutOfMemory : ErrorKind::kRuntime,
      traits_.name, " could not ", action, ": ", failure->message);
}

void LogicalDevice::check_work(std::string_view action) {
  if (failure_ && !loss_) loss_ = concat("it could not ", action, ": ", failure_->message);
  check(action);
}

}  // namespace teletensor::wgpu
