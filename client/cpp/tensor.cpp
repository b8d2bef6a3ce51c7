// A tensor's memory and properties, its copies, and changes in place.

#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

Storage::Storage(DevicePointer on, std::unique_ptr<Buffer> memory, std::uint64_t size)
    : device(std::move(on)), buffer(std::move(memory)), size_bytes(size) {
  const std::uint64_t total = device->memory_bytes += size;
  std::uint64_t peak = device->peak_memory_bytes;
  while (peak < total && !device->peak_memory_bytes.compare_exchange_weak(peak, total)) {
  }
}

Storage::~Storage() { device->memory_bytes -= size_bytes; }

Tensor detail::adopt(const DevicePointer& device, std::unique_ptr<Buffer> buffer,
                     const Layout& layout, const autodiff::Context& context) {
  return Internals::make(
      {.storage = std::make_shared<Storage>(device, std::move(buffer), layout.extent_bytes()),
       .dtype = layout.dtype(),
       .shape = layout.sizes(),
       .strides = layout.strides(),
       .context = context});
}

Tensor detail::allocate(const Device& device, DType dtype, const Shape& shape) {
  check_limits();
  const Layout layout = contiguous_layout(dtype, shape);
  ops::require_dtype(layout, kCoreDTypes, "a tensor");
  const DevicePointer& state = Internals::state(device);
  const std::uint64_t size_bytes = layout.extent_bytes();
  return adopt(state, size_bytes > 0 ? state->backend->allocate(state->id, size_bytes) : nullptr,
               layout, device.context());
}

std::string detail::describe(const Tensor& tensor) {
  if (is_number(tensor)) return "a number";
  return concat(tensor.is_quantized() ? "quantized " : "", tensor.dtype(),
                format_list(tensor.shape()));
}

Value::Value(Number number) {
  constexpr std::array kDTypeByKind = {DType::kBool, DType::kI64, DType::kI64, DType::kF32};
  tensor_ = Internals::make({.dtype = kDTypeByKind[number.value.index()], .number = number});
}

const Shape& Tensor::shape() const { return state_of(*this).shape; }
const Shape& Tensor::strides() const { return state_of(*this).strides; }
std::int64_t Tensor::size(std::int64_t axis) const { return shape()[axis_of("size", *this, axis)]; }
std::int64_t Tensor::numel() const { return count_elements(shape()); }
DType Tensor::dtype() const { return state_of(*this).dtype; }
Device Tensor::device() const {
  return Internals::make(state_of(*this).storage->device, context());
}
bool Tensor::is_contiguous() const { return teletensor::is_contiguous(shape(), strides()); }
bool Tensor::is_quantized() const { return state_of(*this).codes != nullptr; }

namespace {

Tensor cast(std::string_view op, const Tensor& x, DType to) {
  return record(
      op, Cost::kCheap, ops::kNothing, {x},
      [to](const Tensors& in) { return run("cast", {in[0], to}); },
      [from = x.dtype()](const Saved& s) { return Tensors{s.grad.astype(from)}; });
}

// `target = result`, in place unless autodiff must follow it.
Tensor& update(std::string_view op, Tensor& target, Tensor result, bool may_rebind) {
  require(result.shape() == target.shape(), op, "the result ", Described{result},
          " doesn't fit in ", Described{target});
  if (kFloats.contains(result.dtype()) && !kFloats.contains(target.dtype())) {
    throw Error(ErrorKind::kType, op, ": the result ", describe(result), " can't be stored in ",
                describe(target));
  }
  const bool is_leaf = target.requires_grad() && state_of(target).node->is_leaf();
  if (is_recorded(result) && may_rebind && !is_leaf) return target = result.astype(target.dtype());
  target.copy_from(std::move(result));
  return target;
}

}  // namespace

Tensor Tensor::astype(DType dtype) const {
  return dtype == this->dtype() ? *this : cast("astype", *this, dtype);
}

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }

Tensor Tensor::clone() const {
  if (!is_quantized()) return cast("clone", *this, dtype());
  return record(
      "clone", Cost::kCostly, ops::kNothing, {*this},
      [](const Tensors& in) { return repacked(in[0]); },
      [](const Saved& s) { return Tensors{s.grad}; });
}

void Tensor::copy_from(const Value& source) const {
  Tensor from = Internals::tensor(source);
  require(!is_recorded(*this) && !is_recorded(from), "copy_from",
          "autodiff can't follow a change in place of ", Described{*this},
          "; make it under autodiff::NoGrad, or use slice_assign or x = x + y");
  from = converted("copy_from", from, dtype());
  if (!is_number(from)) {
    from = from.to_device(device());
    // Otherwise an element could be overwritten before it is read.
    if (state_of(from).storage == state_of(*this).storage) from = from.clone();
    naming("copy_from", [&] { return broadcast_strides(from.shape(), from.strides(), shape()); });
  }
  run("assign", {Target{*this}, from});
}

Tensor& Tensor::operator+=(const Value& other) & {
  return update("+=", *this, *this + other, true);
}
Tensor& Tensor::operator-=(const Value& other) & {
  return update("-=", *this, *this - other, true);
}
Tensor& Tensor::operator*=(const Value& other) & {
  return update("*=", *this, *this * other, true);
}
Tensor& Tensor::operator/=(const Value& other) & {
  return update("/=", *this, *this / other, true);
}
void Tensor::operator+=(const Value& other) && { update("+=", *this, *this + other, false); }
void Tensor::operator-=(const Value& other) && { update("-=", *this, *this - other, false); }
void Tensor::operator*=(const Value& other) && { update("*=", *this, *this * other, false); }
void Tensor::operator/=(const Value& other) && { update("/=", *this, *this / other, false); }

}  // namespace teletensor
