#include "client/cpp/nn/internals.h"
#include "client/cpp/ops/checks.h"
#include "teletensor/distributed.h"

namespace teletensor {

using namespace detail;

namespace nn {
namespace {

bool can_be_marked(const Tensor& value) {
  return value.defined() && value.requires_grad() && collective::is_available(value.device());
}

}  // namespace

Parameter::Parameter() : state_(std::make_shared<State>()) {}

Parameter::Parameter(const Tensor& value, Role role, std::optional<Slicing> slicing) : Parameter() {
  static std::atomic<std::uint64_t> last_id = 0;
  state_->id = ParameterId(++last_id);
  state_->role = role;
  state_->slicing = std::move(slicing);
  set(value);
}

Parameter::operator const Tensor&() const {
  if (const std::optional<Slicing>& part = slicing()) {
    throw Error(ErrorKind::kValue, "this parameter is one rank's shard of ",
                format_list(part->shape), "; compute with what sharding::Context::gather returns");
  }
  return value();
}

void Parameter::set(const Tensor& value) const {
  require(id() != ParameterId(), "Parameter::set",
          "this parameter is absent; assign it a Parameter(value)");
  const bool needs_gradient = state_->trainable && role() != Role::kPacked &&
                              kFloats.contains(value.dtype()) && !value.is_quantized() &&
                              value.device().kind() != DeviceKind::kCapture;
  const Tensor old =
      std::exchange(state_->value, needs_gradient ? value.require_grad() : value.detach());
  if (can_be_marked(old)) {
    const auto marked = distributed::params(old);
    state_->mark = marked ? std::optional(marked->param_id) : std::nullopt;
  }
  if (const auto mark = state_->mark; mark && can_be_marked(state_->value))
    distributed::mark(state_->value, *mark);
}

void Parameter::set_trainable(bool trainable) const {
  if (std::exchange(state_->trainable, trainable) != trainable && value().defined()) set(value());
}

PackedParameter::PackedParameter(const PackedTensor& value)
    : layout(value.layout()),
      codes(value.parts().codes, Role::kPacked),
      scales(value.parts().scales, Role::kPacked),
      zeros(value.parts().zeros.defined() ? Parameter(value.parts().zeros, Role::kPacked)
                                          : Parameter()) {}

void PackedParameter::visit(Visitor& visitor) const {
  if (layout.format == PackedFormat::kAwq) {
    visitor("qweight", codes)("qzeros", zeros)("scales", scales);
    return;
  }
  // The parts are flat, so the rows of a stack are a run of each. Neighbours may share a block.
  const auto run_of = [&](std::int64_t values_per_item) -> std::optional<Rows> {
    const std::optional<Rows> rows = visitor.rows();
    if (!rows) return std::nullopt;
    const std::int64_t per_row = count_elements(Sizes(layout.shape).subspan(1));
    const std::int64_t start = layout.shape[0] == 0 ? 0 : (rows->first * per_row) - layout.offset;
    const bool fits = start >= 0 && start % layout.block_size == 0;
    return Rows{fits ? start / values_per_item : Rows::kNowhere,
                divide_up(rows->total * per_row, values_per_item)};
  };
  visitor("codes", codes, run_of(2))("absmax", scales, run_of(layout.block_size));
}

}  // namespace nn

nn::Parameter ModuleAccess::like(const nn::Parameter& model, Tensor value,
                                 std::optional<nn::Slicing> slicing) {
  nn::Parameter other;
  *other.state_ = {.id = model.id(),
                   .value = std::move(value),
                   .role = model.role(),
                   .slicing = std::move(slicing),
                   .trainable = model.state_->trainable,
                   .shard_key = model.state_->shard_key};
  return other;
}

std::optional<nn::Parameter> ModuleAccess::lock(const WeakParameter& weak) {
  nn::Parameter parameter;
  parameter.state_ = weak.lock();
  return parameter.state_ ? std::optional(parameter) : std::nullopt;
}

}  // namespace teletensor
