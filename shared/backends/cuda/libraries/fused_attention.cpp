// Attention, by cuDNN's fused kernel where that applies.

#include <limits>

#include "shared/backends/cuda/libraries/dnn_plan.h"

namespace teletensor::gpu {
namespace {

// cuDNN compiles a kernel for each shape. Decoding has a new one with each token, and small calls
// would never earn that back.
constexpr Index kLeastFusedQueries = 64;
constexpr Index kLeastFusedScores = Index{1} << 22;
constexpr Index kWidestFusedHead = 128;

bool attend_fused(DnnPlan& plan, const Frame& frame, Run& run) {
  const std::array tensors = {frame.array(0), frame.array(1), frame.array(2), frame.outputs[0]};
  const Array& result = tensors[3];
  alignas(kDnnAlignment) auto scale = frame.number<float>(5);
  alignas(kDnnAlignment) float hidden = -std::numeric_limits<float>::infinity();
  const Index keys = tensors[1].size_back(2);
  if (!kHalves.contains(result.dtype) || frame.is_tensor(3) || !(scale > 0) ||
      result.size_back(2) < kLeastFusedQueries ||
      result.count() / result.size_back(1) < kLeastFusedScores / keys) {
    return false;
  }
  std::array<DnnLayout, 4> layouts;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<DnnLayout> layout = attention_layout(tensors[i]);
    if (!layout || layout->sizes[3] > kWidestFusedHead ||
        !is_aligned(tensors[i].data, kDnnAlignment))
      return false;
    layouts[i] = *layout;
  }
  const auto make = [&] { return attention_graph(layouts, result.dtype, frame.flag(4)); };
  if (!plan.prepare(make, result.dtype, result.count(), run)) return false;
  plan.execute(std::array<void*, 6>{tensors[0].data, tensors[1].data, tensors[2].data, result.data,
                                    &scale, &hidden},
               run);
  return true;
}

}  // namespace

Routine fused_attention_routine(const ops::CheckedCall& call) {
  if (!is<ops::Attention>(call)) return {};
  return [plan = std::make_shared<DnnPlan>(), in_blocks = attention_routine(call)](
             const Frame& frame, Run& run) {
    return attend_fused(*plan, frame, run) || in_blocks(frame, run);
  };
}

}  // namespace teletensor::gpu
