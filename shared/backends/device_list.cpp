#include "shared/backends/device_list.h"

#include <algorithm>

#include "shared/backends/plugin.h"
#include "shared/base/settings.h"

namespace teletensor {
namespace {

constexpr std::uint64_t kMaxDevices = 64;

std::vector<DeviceName> first_devices(const std::string& kind, std::uint32_t count) {
  std::vector<DeviceName> devices(count, {kind});
  for (std::uint32_t index = 0; index < count; ++index) devices[index].index = index;
  return devices;
}

}  // namespace

const std::vector<std::string>& gpu_kinds() {
  static const std::vector<std::string> kKinds = split_list(TELETENSOR_GPU_KINDS);
  return kKinds;
}

bool is_plugin_name(std::string_view text) {
  return !text.empty() &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string_view::npos;
}

bool is_device_kind(const std::string& text) {
  return text == "cpu" || std::ranges::count(gpu_kinds(), text) > 0 ||
         std::ranges::count(split_list(TELETENSOR_NAMED_KINDS), text) > 0 ||
         (is_plugin_name(text) && is_in_plugin_path(text));
}

std::vector<DeviceName> parse_devices(std::string_view text) {
  std::string typed = lowercase(text);
  std::erase(typed, ' ');
  const auto refuse = [&](std::string_view why) {
    return Error(ErrorKind::kValue, "the device list '", printable(text), "' ", why,
                 "; write cpu:N for N CPU devices, or ", gpu_kinds().front(),
                 ":0,1 for those GPUs");
  };
  if (typed == "auto") return {};
  const std::string kind = typed.substr(0, typed.find(':'));
  if (kind == "cpu") {
    const std::uint64_t count = typed == kind ? 1 : parse_number(typed.substr(4)).value_or(0);
    if (count < 1 || count > kMaxDevices) throw refuse("needs a count from 1 to 64");
    return first_devices(kind, count);
  }
  if (!is_device_kind(kind))
    throw refuse("names no known kind of device, nor a plugin in TELETENSOR_PLUGIN_PATH");
  if (typed == kind) return {{kind, 0}};
  if (typed == kind + ":all") return {{kind, kEveryDevice}};

  std::vector<DeviceName> devices;
  std::istringstream items(typed + ",");
  for (std::string item; std::getline(items, item, ',');) {
    if (item.starts_with(kind + ":")) item.erase(0, kind.size() + 1);
    const std::uint64_t index = parse_number(item).value_or(kMaxDevices);
    if (index >= kMaxDevices) throw refuse("needs GPU numbers from 0 to 63");
    if (std::ranges::find(devices, index, &DeviceName::index) != devices.end())
      throw refuse("names a GPU twice");
    devices.push_back({kind, static_cast<std::uint32_t>(index)});
  }
  return devices;
}

std::vector<DeviceName> choose_devices(std::vector<DeviceName> wanted) {
  if (wanted.empty()) {
    for (const std::string& kind : gpu_kinds()) {
      Plugin* const plugin = find_plugin(kind);
      if (const std::uint32_t count = plugin != nullptr ? plugin->count_devices() : 0; count > 0)
        return first_devices(kind, count);
    }
    return {{"cpu", 0}};
  }
  const auto [kind, first] = wanted.front();
  if (kind == "cpu") return wanted;
  Plugin& plugin = load_plugin(kind);
  // With no device at all, the plugin says why there is no first one.
  if (first == kEveryDevice) wanted = first_devices(kind, std::max(plugin.count_devices(), 1U));
  for (const DeviceName& device : wanted) plugin.describe_device(device.index);
  return wanted;
}

}  // namespace teletensor
