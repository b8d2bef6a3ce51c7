// A trait is something that the device must know about particular ops, and can't tell from their
// schemas or their tags. One table has it all. Only the shape rules, which are functions, go by
// name elsewhere.
#pragma once

#include <cstdint>
#include <string_view>

namespace teletensor::device {

enum class Trait : std::uint8_t {
  // It replaces its tensor's values without reading them.
  kOverwrites,
  // It changes its running statistics, although its schema does not say so.
  kUpdatesRunningStatistics,
  // Its index tensors may be on the CPU, and are then moved to its device.
  kMovesIndices,
  // It may read a tensor on another device of the same session.
  kCrossesDevices,
  // Its shapes don't depend on values, although PyTorch tags it so. Indexing has the tag for
  // boolean
  // masks, which its shape function refuses by itself, and the CTC loss has constant lengths.
  kHasStaticShapes,
  // Its numbers decide its result's shape, so they are part of its plan's key.
  kNumbersSetShapes,
  // These two stand in for tags that the op lacks.
  kSeeded,
  kElementwise,
  // It moves elements about, so its `out` may not even be one of its inputs.
  kRearranges,
  // It resizes its `out` before it looks for elements that overlap there.
  kResizesOutFirst,
  // On integers it gives the same result on every device, so the client can work that out.
  kExactOnIntegers,
  // The server must get it although it has a composite kernel, which refuses unknown devices.
  kNeedsOwnKernel,
  // Its composite kernel must run here, since that calls the ops of normalization.h.
  kNeedsComposite,
};

// `name` is as in "aten::add.Tensor", or "aten::add" for an op with no overload's name.
bool has_trait(std::string_view name, Trait trait);

}  // namespace teletensor::device
