#include "client/python/device/known_values.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/as_strided_native.h>

#include "client/python/device/storages.h"
#include "client/python/device/unobserved.h"

namespace teletensor::device {
namespace {

using at::Tensor;

// Below this ATen stays on one thread, and an op takes a few microseconds.
constexpr std::size_t kMaxElements = 16384;
constexpr std::int64_t kMaxHeldBytes = std::int64_t{64} << 20;
// What a tensor takes beyond its values.
constexpr std::int64_t kOverheadBytes = 512;

std::atomic<std::int64_t> held_bytes = 0;

std::int64_t cost_bytes(const Tensor& values) {
  return kOverheadBytes + std::int64_t(values.storage().nbytes());
}

KnownValues& record_of(const Tensor& remote) { return remote_storage(remote.storage()).known; }

bool is_exact(at::ScalarType dtype) {
  return dtype == at::kLong || dtype == at::kBool || dtype == at::kInt || dtype == at::kShort ||
         dtype == at::kChar || dtype == at::kByte;
}

bool is_small_and_dense(const Tensor& remote) {
  return is_exact(remote.scalar_type()) && remote.numel() > 0 &&
         std::size_t(remote.numel()) <= kMaxElements && !remote.is_neg() &&
         remote.is_non_overlapping_and_dense() && remote.nbytes() == remote.storage().nbytes();
}

Tensor empty_twin(const Tensor& remote) {
  return at::detail::empty_strided_cpu(remote.sizes(), remote.strides(), remote.scalar_type());
}

// Nothing if the argument has a float in it, or values that are not known.
std::optional<c10::IValue> on_cpu(const c10::IValue& value, Access access, std::uint64_t failures) {
  // `ones` fills with 1.0 whatever the dtype.
  if (value.isComplexDouble() || (value.isDouble() && value.toDouble() != 1)) return std::nullopt;
  if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) {
      std::optional<c10::IValue> moved = on_cpu(element, access, failures);
      if (!moved) return std::nullopt;
      list.push_back(*std::move(moved));
    }
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  const Tensor& tensor = value.toTensor();
  if (!is_exact(tensor.scalar_type())) return std::nullopt;
  if (!tensor.is_privateuseone()) return value;
  if (access == Access::kRead) {
    if (Tensor values = known_values(tensor, failures); values.defined()) return values;
  } else if (access == Access::kOverwrite && can_keep_values(tensor)) {
    return empty_twin(tensor);
  }
  return std::nullopt;
}

bool has_same_layout(const Tensor& values, const Tensor& remote) {
  return values.strides() == remote.strides() && values.storage().nbytes() == remote.nbytes();
}

}  // namespace

KnownValues::~KnownValues() {
  if (values_.defined()) held_bytes -= cost_bytes(values_);
}

void KnownValues::keep(Tensor values, std::uint64_t failures) {
  if (held_bytes >= kMaxHeldBytes || has_kept_.exchange(true)) return;
  held_bytes += cost_bytes(values);
  values_ = std::move(values);
  failures_ = failures;
  state_.store(State::kKnown, std::memory_order_release);
}

const Tensor* KnownValues::find(at::ScalarType dtype, std::uint64_t failures) const {
  return state() == State::kKnown && failures_ == failures && values_.scalar_type() == dtype
             ? &values_
             : nullptr;
}

Evaluation::Evaluation(const Op& op, Arguments arguments, std::uint64_t failures)
    : op_(op), failures_(failures), possible_(op.exact_on_integers && uses_known_values) {
  for (std::size_t i = 0; possible_ && i < arguments.size(); ++i) {
    std::optional<c10::IValue> moved = on_cpu(arguments[i], op.parameters[i].access, failures);
    possible_ = moved.has_value();
    if (moved) on_cpu_.push_back(*std::move(moved));
  }
}

void Evaluation::finish(std::span<const c10::IValue> returns) {
  if (!possible_ || returns.size() != 1 || !is_small_and_dense(returns[0].toTensor())) return;
  const Tensor& remote = returns[0].toTensor();
  const Unobserved unobserved;
  try {
    op_.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &on_cpu_);
  } catch (const std::exception&) {
    return;  // It is the server's to report.
  }
  const Tensor& values = on_cpu_.front().toTensor();
  if (values.sizes() != remote.sizes() || values.scalar_type() != remote.scalar_type()) return;
  record_of(remote).keep(
      has_same_layout(values, remote) ? values : empty_twin(remote).copy_(values), failures_);
}

bool can_keep_values(const Tensor& remote) {
  return uses_known_values && is_small_and_dense(remote) && record_of(remote).is_blank();
}

void keep_values(const Tensor& remote, const Tensor& values, std::uint64_t failures) {
  Tensor copy = empty_twin(remote);
  std::memcpy(copy.mutable_data_ptr(), values.const_data_ptr(), copy.nbytes());
  record_of(remote).keep(std::move(copy), failures);
}

Tensor known_values(const Tensor& remote, std::uint64_t failures) {
  const Tensor* const entire = record_of(remote).find(remote.scalar_type(), failures);
  if (entire == nullptr || remote.is_neg() || std::size_t(remote.numel()) > kMaxElements) return {};
  return at::native::as_strided_tensorimpl(*entire, remote.sizes(), remote.strides(),
                                           remote.storage_offset());
}

}  // namespace teletensor::device
