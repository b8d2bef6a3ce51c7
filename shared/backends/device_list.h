// These parse a list of devices, as `--devices` takes it, and check it against this machine. A
// device's kind is the name of its plugin. The kind "cpu" is always there, with or without its
// plugin.
#pragma once

#include "shared/backends/backend.h"

namespace teletensor {

// An index that `choose_devices` replaces with those of all the devices of its kind.
inline constexpr std::uint32_t kEveryDevice = UINT32_MAX;

// The kinds of GPU that this build comes with, in the order in which "auto" tries them.
const std::vector<std::string>& gpu_kinds();

// Whether it has only lower-case letters, digits and _, as a plugin's name must.
bool is_plugin_name(std::string_view text);

// Whether it is "cpu", one of those GPUs, a kind such as "wgpu" that is served only when it is
// named, or a plugin in $TELETENSOR_PLUGIN_PATH.
bool is_device_kind(const std::string& text);

// "cpu:N" for N devices, "KIND:0,1" for those devices, or "KIND:all". "auto" gives none. It loads
// no plugin.
std::vector<DeviceName> parse_devices(std::string_view text);

// Checks that the devices exist. For none, it gives every GPU of the first kind that has some, or
// else one CPU device.
std::vector<DeviceName> choose_devices(std::vector<DeviceName> wanted);

}  // namespace teletensor
