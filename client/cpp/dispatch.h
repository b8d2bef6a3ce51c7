// Dispatch runs one core op on its tensors' device. This level knows nothing of autodiff or
// promotion.
#pragma once

#include "client/cpp/state.h"

namespace teletensor::detail {

// The tensor that an op overwrites.
struct Target {
  const Tensor& tensor;
};

// One argument of an op, by reference. An undefined tensor is none.
class Input {
 public:
  using Kinds = std::variant<const Tensor*, const Target*, const std::vector<Tensor>*, const Shape*,
                             Number, std::int64_t, bool, DType>;

  Input(const Tensor& tensor) : value(&tensor) {}
  Input(const Target& target) : value(&target) {}
  Input(const std::vector<Tensor>& list) : value(&list) {}
  Input(const Shape& integers) : value(&integers) {}
  Input(Number number) : value(number) {}
  Input(DType dtype) : value(dtype) {}
  Input(bool flag) : value(flag) {}
  template <std::integral T>
  Input(T integer) : value(static_cast<std::int64_t>(integer)) {}

  Kinds value;
};

struct Placement {
  // Where to run. By default it is where the tensors are, and they must agree.
  const Device* device = nullptr;
  std::optional<std::uint64_t> seed;
};

// The op's outputs; undefined for those that it lacks.
std::array<Tensor, 2> run_all(std::string_view op, std::span<const Input> inputs,
                              const Placement& placement = {});

inline Tensor run(std::string_view op, std::initializer_list<Input> inputs,
                  const Placement& placement = {}) {
  return run_all(op, inputs, placement)[0];
}

// A result takes the strongest of its inputs' contexts: autodiff wins over none, and checkpointing
// over none.
bool is_stronger(const autodiff::Context& a, const autodiff::Context& than);

}  // namespace teletensor::detail
