#include "shared/backends/wgpu/runtime/loop_probe.h"

#include <array>

namespace teletensor::wgpu {

void require_long_loops(Context& context) {
  // A compiler can't turn a sum of floats into a product.
  constexpr const char* kCounting =
      "@group(0) @binding(0) var<uniform> turns: u32;"
      "@group(0) @binding(1) var<storage, read_write> counted: f32;"
      "@compute @workgroup_size(1) fn main() {"
      "  var count = 0.0;"
      "  for (var i = 0u; i < turns; i++) { count += 1.0; }"
      "  counted = count;"
      "}";
  constexpr std::uint32_t kTurns = 100'000;
  const auto lock = context.lock();
  float counted = 0;
  const std::unique_ptr<Memory> result = context.allocate(sizeof counted);
  context.queue().dispatch(*context.pipelines().find(kCounting, "w", [] { return kCounting; }),
                           std::array{result->pages.front().get()}, std::array{kTurns}, {});
  context.read(*result, 0, {reinterpret_cast<char*>(&counted), sizeof counted});
  if (counted == kTurns) return;
  throw Error(ErrorKind::kUnsupported, "the software driver of ", context.traits().name,
              " cuts long loops short, so its results would be wrong; install your GPU's Vulkan "
              "driver or Mesa 26.2, or use the cpu device");
}

}  // namespace teletensor::wgpu
