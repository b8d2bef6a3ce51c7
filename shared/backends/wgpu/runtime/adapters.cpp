#include "shared/backends/wgpu/runtime/adapters.h"

#include <dlfcn.h>

#include <algorithm>
#include <functional>

#include "shared/base/error.h"

namespace teletensor::wgpu {
namespace {

Adapter describe(WGPUAdapter handle) {
  WGPUAdapterInfo info{.adapterType = WGPUAdapterType_Unknown};
  wgpuAdapterGetInfo(handle, &info);
  Adapter adapter{handle, printable(view_of(info.device)), printable(view_of(info.description)),
                  info.adapterType};
  wgpuAdapterInfoFreeMembers(info);
  return adapter;
}

std::vector<Adapter> find_adapters() {
  // OpenGL would show the same GPUs again, with fewer features.
  const WGPUInstanceExtras extras{.chain = {.sType = WGPUSType(WGPUSType_InstanceExtras)},
                                  .backends = WGPUInstanceBackend_Primary,
                                  .flags = WGPUInstanceFlag_DiscardHalLabels};
  const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
  WGPUInstance instance = wgpuCreateInstance(&descriptor);
  std::vector<WGPUAdapter> handles(wgpuInstanceEnumerateAdapters(instance, nullptr, nullptr));
  wgpuInstanceEnumerateAdapters(instance, nullptr, handles.data());
  std::vector<Adapter> found(handles.size());
  std::ranges::transform(handles, found.begin(), describe);
  if (!std::ranges::all_of(found, &Adapter::is_software))
    std::erase_if(found, std::mem_fn(&Adapter::is_software));
  std::ranges::stable_sort(found, {}, &Adapter::type);
  return found;
}

}  // namespace

const std::vector<Adapter>& adapters() {
  static const auto& found = *new std::vector<Adapter>(find_adapters());
  return found;
}

const Adapter& require_adapter(std::uint32_t index) {
  if (index < adapters().size()) return adapters()[index];
  if (!adapters().empty()) {
    throw Error(ErrorKind::kUnsupported, "there is no wgpu:", index, ": this machine has ",
                adapters().size(), " WebGPU adapter", adapters().size() == 1 ? "" : "s",
                "; name a lower number");
  }
  if (!find_vulkan_loader()) {
    throw Error(ErrorKind::kUnsupported,
                "wgpu needs Vulkan's loader, libvulkan.so.1, which is missing; install it, as "
                "with `apt install libvulkan1 mesa-vulkan-drivers`");
  }
  throw Error(ErrorKind::kUnsupported,
              "WebGPU finds no adapter; install your GPU's Vulkan driver, which for Intel and AMD "
              "is in mesa-vulkan-drivers, and see that this account may open /dev/dri/renderD*");
}

std::optional<std::string> find_vulkan_loader() {
  void* const loader = dlopen("libvulkan.so.1", RTLD_LAZY | RTLD_LOCAL);
  Dl_info found{};
  if (loader == nullptr || dladdr(dlsym(loader, "vkGetInstanceProcAddr"), &found) == 0)
    return std::nullopt;
  return found.dli_fname;
}

}  // namespace teletensor::wgpu
