#include "shared/backends/frame_plan.h"

#include <algorithm>

namespace teletensor {
namespace {

kernels::Array array_of(const Layout& layout) {
  // An empty tensor's strides are unchecked, and could overflow a kernel's arithmetic.
  static constexpr std::array<kernels::Index, ops::kMaxCoreRank> kZeros{};
  const bool empty = layout.extent_bytes() == 0;
  return {nullptr, layout.dtype(), layout.sizes(),
          empty ? Sizes(kZeros).first(layout.sizes().size()) : layout.strides()};
}

}  // namespace

FramePlan::FramePlan(const Signature& signature)
    : call_(ops::check(signature)), shapes_(signature.arguments) {
  for (const Argument& argument : signature.arguments) {
    if (argument.kind != ArgumentKind::kList) add_slot(argument);
    for (const Argument& element : argument.elements) add_slot(element);
  }
  std::ranges::transform(call_.outputs, shapes_.outputs.begin(), array_of);
}

bool FramePlan::has_work() const {
  return (call_.outputs.empty() ? shapes_.tensor(0) : call_.outputs.front()).extent_bytes() > 0;
}

void FramePlan::add_slot(const Argument& argument) {
  if (takes_operand(argument))
    operands_.push_back(
        {shapes_.slots.size(), argument.tensor ? argument.tensor->extent_bytes() : 0});
  shapes_.slots.push_back({argument.tensor ? array_of(*argument.tensor) : kernels::Array()});
}

}  // namespace teletensor
