// A public Tensor or Device is a handle. These are the states that the handles share.
#pragma once

#include <atomic>

#include "client/connection/plan_cache.h"
#include "shared/backends/backend.h"
#include "shared/base/error.h"
#include "shared/tensor/shape.h"
#include "teletensor/autodiff.h"
#include "teletensor/quantization.h"

namespace teletensor::detail {

// A signature, with its outputs worked out and its kernel ready.
struct Plan {
  Signature signature;
  std::unique_ptr<Kernel> kernel;
};

struct DeviceState {
  DeviceState(DeviceKind of_kind, std::string called, std::shared_ptr<Backend> on,
              DeviceId number = {})
      : kind(of_kind), name(std::move(called)), backend(std::move(on)), id(number) {}

  const DeviceKind kind;
  const std::string name;
  const std::shared_ptr<Backend> backend;
  const DeviceId id;
  client::PlanCache<Plan> plans;
  std::atomic<std::uint64_t> memory_bytes = 0;
  std::atomic<std::uint64_t> peak_memory_bytes = 0;
};

using DevicePointer = std::shared_ptr<DeviceState>;

struct Source;

struct Storage {
  Storage(DevicePointer on, std::unique_ptr<Buffer> memory, std::uint64_t size);
  ~Storage();

  const DevicePointer device;
  const std::unique_ptr<Buffer> buffer;  // May be null if there are no bytes.
  const std::uint64_t size_bytes;
  // Counts changes in place, so that autodiff can tell when a value that it saved is gone.
  std::atomic<std::uint64_t> version = 0;
  // If a backward pass should fetch these bytes again, rather than hold them. It is set before any
  // other thread has the storage.
  std::shared_ptr<Source> source;
};

// A quantized tensor is a view of `count` codes, rather than of its storage's bytes.
struct Codes {
  QuantizedParts parts;
  std::int64_t count = 0;
};

struct Recipe;

struct TensorState {
  std::shared_ptr<Storage> storage;  // Null for the number in a Value.
  DType dtype = DType::kF32;
  Shape shape;
  Shape strides;
  std::int64_t offset = 0;
  std::optional<Number> number;
  std::shared_ptr<const Codes> codes;
  autodiff::Context context;
  std::shared_ptr<Node> node;            // If it requires a gradient.
  std::shared_ptr<const Recipe> recipe;  // If a backward pass should recompute it.
};

// The library's way into the private parts of its public classes.
struct Internals {
  static const TensorState* find(const Tensor& tensor) { return tensor.state_.get(); }
  static const std::shared_ptr<const TensorState>& share(const Tensor& tensor) {
    return tensor.state_;
  }
  static Tensor make(TensorState state) {
    Tensor tensor;
    tensor.state_ = std::make_shared<TensorState>(std::move(state));
    return tensor;
  }
  static const Tensor& tensor(const Value& value) { return value.tensor_; }
  static const DevicePointer& state(const Device& device) { return device.state_; }
  static Device make(DevicePointer state, autodiff::Context context = {}) {
    return {std::move(state), std::move(context)};
  }
  using ByLeaf = autodiff::Gradients::ByLeaf;
  static autodiff::Gradients make(ByLeaf now, std::function<const ByLeaf&()> later) {
    autodiff::Gradients gradients;
    gradients.by_leaf_ = std::move(now);
    gradients.later_ = std::move(later);
    return gradients;
  }
};

inline const TensorState& state_of(const Tensor& tensor) {
  const TensorState* const state = Internals::find(tensor);
  if (state == nullptr)
    throw Error(ErrorKind::kValue, "a tensor is undefined; assign one to it first");
  return *state;
}

inline bool is_number(const Tensor& tensor) { return state_of(tensor).number.has_value(); }

// A copy of the tensor's state with no place in autodiff's graph, to make another from.
inline TensorState untracked(const Tensor& tensor) {
  TensorState state = state_of(tensor);
  state.node = nullptr;
  state.recipe = nullptr;
  return state;
}

// A contiguous tensor on all of a new storage.
Tensor adopt(const DevicePointer& device, std::unique_ptr<Buffer> buffer, const Layout& layout,
             const autodiff::Context& context);
// The same, with memory for the caller to fill.
Tensor allocate(const Device& device, DType dtype, const Shape& shape);

// "float32[2, 3]".
std::string describe(const Tensor& tensor);

// Throws if one of this thread's Deadline or Cancellable scopes has run out.
// In a client::Uninterrupted scope it throws only for a call that is blocked on a server.
void check_limits(bool is_blocked = false);

}  // namespace teletensor::detail
