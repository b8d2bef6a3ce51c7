// These make WebGPU's C objects and strings easy to use from C++.
#pragma once

#include <wgpu.h>

#include <memory>
#include <string_view>

namespace teletensor::wgpu {

template <class Raw, void (*kRelease)(Raw)>
struct Releaser {
  void operator()(Raw raw) const { kRelease(raw); }
};

template <class Raw, void (*kRelease)(Raw)>
using Handle = std::unique_ptr<std::remove_pointer_t<Raw>, Releaser<Raw, kRelease>>;

inline std::string_view view_of(WGPUStringView text) { return {text.data, text.length}; }
inline WGPUStringView string_view_of(std::string_view text) { return {text.data(), text.size()}; }

}  // namespace teletensor::wgpu
