// Some small integer and bool tensors have values that follow from what the client sent, such as an
// attention mask. The client runs the same exact ops on a copy, and answers reads of them itself.
// The server still runs every op.
//
// Only a storage's first values are ever known. A server may skip an update after a failure, so the
// client could only guess what one leaves behind.
#pragma once

#include "client/python/device/op.h"

namespace teletensor::device {

// TELETENSOR_KNOWN_VALUES.
inline std::atomic<bool> uses_known_values = true;

// What is known of one storage. Any thread may use it.
class KnownValues {
 public:
  explicit KnownValues(bool written) : state_(written ? State::kUnknown : State::kBlank) {}
  KnownValues(const KnownValues&) = delete;
  KnownValues& operator=(const KnownValues&) = delete;
  ~KnownValues();

  bool is_blank() const { return state() == State::kBlank; }

  // RemoteStorage calls this before the server is told of a write.
  void forget() { state_.store(State::kUnknown, std::memory_order_relaxed); }

  // `failures` is the stream's count. Any failure may have poisoned the storage, and so ends this.
  void keep(at::Tensor values, std::uint64_t failures);
  // A CPU tensor that spans the storage, or null.
  const at::Tensor* find(at::ScalarType dtype, std::uint64_t failures) const;

 private:
  enum class State : std::uint8_t { kBlank, kKnown, kUnknown };
  State state() const { return state_.load(std::memory_order_acquire); }

  std::atomic<State> state_;
  std::atomic<bool> has_kept_ = false;  // So the two below are set at most once.
  at::Tensor values_;
  std::uint64_t failures_ = 0;
};

// Follows one call. It is made before the call is sent, and finished after.
class Evaluation {
 public:
  Evaluation(const Op& op, Arguments arguments, std::uint64_t failures);
  void finish(std::span<const c10::IValue> returns);

 private:
  const Op& op_;
  std::uint64_t failures_;
  bool possible_;
  std::vector<c10::IValue> on_cpu_;
};

// Whether `keep_values` may follow the next write of all of that remote tensor.
bool can_keep_values(const at::Tensor& remote);
// Copies those of a CPU tensor that has the same layout.
void keep_values(const at::Tensor& remote, const at::Tensor& values, std::uint64_t failures);
// A CPU tensor with the remote one's values and layout, or an undefined one. Don't change it.
at::Tensor known_values(const at::Tensor& remote, std::uint64_t failures);

}  // namespace teletensor::device
