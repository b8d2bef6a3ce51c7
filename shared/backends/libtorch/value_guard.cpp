#include "shared/backends/libtorch/value_guard.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/where.h>

#include <cmath>

namespace teletensor::libtorch {
namespace {

using at::Tensor;

// One element of each axis that is only broadcast.
Tensor without_repeats(Tensor values) {
  for (std::int64_t axis = 0; axis < values.dim(); ++axis) {
    if (values.stride(axis) == 0 && values.size(axis) > 1) values = values.narrow(axis, 0, 1);
  }
  return values;
}

Tensor clamped(const Tensor& values, const ValueGuard::Bounds& bounds) {
  if (values.is_floating_point()) {
    const Tensor numbers = values.nan_to_num(bounds.lowest);
    return std::isinf(bounds.highest) ? numbers.clamp_min(bounds.lowest)
                                      : numbers.clamp(bounds.lowest, bounds.highest);
  }
  const double limit = values.scalar_type() == at::kInt ? INT32_MAX : 0x1p62;
  return values.clamp(std::int64_t(std::max(bounds.lowest, -limit)),
                      std::int64_t(std::min(bounds.highest, limit)));
}

}  // namespace

void ValueGuard::Requirement::verify() const {
  for (const at::Scalar& end : range->ends()) {
    const double value = end.toDouble();
    if (std::isnan(value) || value < bounds.lowest || value > bounds.highest) throw complaint(end);
  }
}

ValueGuard::ValueGuard(const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                       const Sources& sources, Gpu* gpu)
    : schema_(schema), stack_(stack), sources_(sources), gpu_(gpu) {
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    if (parameter.alias_info() == nullptr || !parameter.alias_info()->isWrite()) continue;
    is_in_place_ = !parameter.is_out();
    // A view of its own, since the kernel may give an `out` tensor other strides.
    if (stack[i].toTensor().numel() > 0) targets_.push_back(stack[i].toTensor().alias());
  }
}

c10::IValue& ValueGuard::argument(std::string_view name) {
  return stack_.at(schema_.argumentIndexWithName(name).value_or(-1));
}

KnownRange* ValueGuard::known_range_of(const Tensor& values) const {
  for (const auto& [tensor, buffer] : sources_) {
    if (!tensor.is_same(values) || values.is_neg()) continue;
    std::unique_ptr<KnownRange>& known = buffer->known_range;
    if (!known || known->key.version != buffer->version)
      known = std::make_unique<KnownRange>(KnownRange{{.version = buffer->version}});
    return known.get();
  }
  return nullptr;
}

Tensor ValueGuard::within(const Tensor& values, const Bounds& bounds, Complaint complaint,
                          Axes axes) {
  if (values.numel() == 0) return values;
  KnownRange* const known = known_range_of(values);
  KnownRange::Key key{known != nullptr ? known->key.version : 0,
                      values.scalar_type(),
                      values.storage_offset(),
                      at::DimVector(values.sizes()),
                      at::DimVector(values.strides()),
                      bounds.ignored};
  Requirement requirement{known != nullptr && known->key == key ? known->range : nullptr, bounds,
                          std::move(complaint)};
  if (requirement.range && requirement.range->has_arrived()) {
    requirement.verify();
    return values;
  }

  const Tensor distinct = without_repeats(values);
  const Tensor is_ignored = bounds.ignored ? distinct.eq(*bounds.ignored) : Tensor();
  if (!requirement.range) {
    requirement.range = std::make_shared<ValueRange>(
        bounds.ignored ? distinct.masked_fill(is_ignored, 0) : distinct, gpu_);
    if (known != nullptr) *known = {std::move(key), requirement.range};
  }
  const auto overlaps = [&](const Tensor& target) {
    return at::has_internal_overlap(target) == at::MemOverlap::Yes || target.is_alias_of(values);
  };
  // No value is harmless, or the kernel has an overlap to refuse. Neither is common enough to
  // hurry.
  if (bounds.highest < bounds.lowest || std::ranges::any_of(targets_, overlaps)) {
    requirement.verify();
    return values;
  }
  requirements_.push_back(std::move(requirement));

  Tensor harmless = clamped(distinct, bounds);
  if (bounds.ignored) harmless = at::where(is_ignored, distinct, harmless);
  if (!targets_.empty()) {
    const Tensor is_bad = harmless.ne(distinct).any();
    // With every index at 0, only that slice of the target needs a backup.
    if (is_in_place_ && axes.count > 0) harmless.masked_fill_(is_bad, 0);
    back_up(is_bad, is_in_place_ ? axes : Axes{0, 0});
  }
  return harmless.expand(values.sizes());
}

void ValueGuard::require(const Tensor& conditions, Error error, bool may_write) {
  requirements_.push_back({std::make_shared<ValueRange>(conditions, gpu_),
                           {1, 1},
                           [error = std::move(error)](const at::Scalar&) { return error; }});
  if (may_write && !targets_.empty()) back_up(conditions.all().logical_not(), {0, 0});
}

void ValueGuard::back_up(const Tensor& is_bad, Axes axes) {
  for (Tensor place : targets_) {
    const std::int64_t end = std::min(axes.first + axes.count, place.dim());
    for (std::int64_t axis = axes.first; axis < end; ++axis) place = place.narrow(axis, 0, 1);
    backups_.push_back({place, place.clone(), is_bad.to(place.device())});
  }
}

Check ValueGuard::finish() {
  for (auto& [place, values, is_needed] : backups_) at::where_out(place, is_needed, values, place);
  if (requirements_.empty()) return nullptr;
  return [requirements = std::move(requirements_)] {
    for (const Requirement& requirement : requirements) requirement.verify();
  };
}

}  // namespace teletensor::libtorch
