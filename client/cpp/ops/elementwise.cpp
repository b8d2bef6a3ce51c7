#include <unordered_map>

#include "client/cpp/ops/checks.h"
#include "shared/ops/core/binary.h"
#include "shared/ops/core/unary.h"

namespace teletensor {

using namespace detail;

namespace {

struct Entry {
  const ops::OpInfo* info;
  Tensors (*gradients)(const Saved&);  // Null if the op has none.
};

template <class Op>
Entry entry_for() {
  if constexpr (requires(Saved s) { Op::gradient(s); }) {
    return {&Op::info, [](const Saved& s) { return Tensors{Op::gradient(s)}; }};
  } else if constexpr (requires(Saved s) { Op::gradient_a(s); }) {
    return {&Op::info, [](const Saved& s) {
              return Tensors{s.wants(0) ? Op::gradient_a(s) : Tensor(),
                             s.wants(1) ? Op::gradient_b(s) : Tensor()};
            }};
  }
  return {&Op::info, nullptr};
}

const Entry& find(std::string_view op) {
  // Never destroyed, since another thread or a global's destructor may compute during exit.
  static const auto& entries = *[]<class... Ops>(ops::OpList<Ops...>) {
    return new std::unordered_map<std::string_view, Entry>{{Ops::info.name, entry_for<Ops>()}...};
  }(ops::kUnaryOps + ops::kBinaryOps);
  return entries.at(op);
}

// Arithmetic sees a number in full. A comparison sees it as the tensor would store it, so that a
// float16 0.1 equals 0.1.
Tensor as_stored(const Tensor& value) {
  const std::optional<Number>& number = state_of(value).number;
  if (!number || !kHalves.contains(value.dtype())) return value;
  const auto exact = float(std::get<double>(number->value));
  const float stored = value.dtype() == DType::kF16 ? decode_f16(encode_f16(exact))
                                                    : decode_bf16(encode_bf16(exact));
  return Internals::make({.dtype = value.dtype(), .number = stored});
}

Tensor apply(std::string_view op, Tensors inputs) {
  const Entry& entry = find(op);
  DType dtype = common_dtype(op, inputs);
  if (entry.info->dtypes == kFloats && !kFloats.contains(dtype)) dtype = DType::kF32;
  for (Tensor& input : inputs) {
    input = converted(op, input, dtype);
    if (entry.info->shape == ops::broadcast_to_bool) input = as_stored(input);
  }
  const auto forward = [info = entry.info](const Tensors& in) {
    return in.size() == 1 ? run(info->name, {in[0]}) : run(info->name, {in[0], in[1]});
  };
  if (entry.gradients == nullptr) return forward(inputs);
  return record(entry.info->name, Cost::kCheap, entry.info->gradient_uses, inputs, forward,
                entry.gradients);
}

}  // namespace

Tensor detail::unary(std::string_view op, const Tensor& x) { return apply(op, {x}); }

Tensor detail::binary(std::string_view op, const Value& a, const Value& b) {
  return apply(op, {Internals::tensor(a), Internals::tensor(b)});
}

Tensor bitwise_not(const Tensor& x) {
  return x.dtype() == DType::kBool ? logical_not(x) : unary("bitwise_not", x);
}

Tensor where(const Tensor& condition, const Value& a, const Value& b) {
  const DType dtype = common_dtype("where", {Internals::tensor(a), Internals::tensor(b)});
  Tensor first = converted("where", Internals::tensor(a), dtype);
  const Tensor second = converted("where", Internals::tensor(b), dtype);
  if (const auto& number = state_of(first).number; number && is_number(second))
    first = full({}, *number, condition.device(), dtype);
  return record(
      "where", Cost::kCheap, ops::kFirst, {condition, first, second},
      [](const Tensors& in) { return run("where", {in[0], in[1], in[2]}); },
      [](const Saved& s) {
        return Tensors{{},
                       s.wants(1) ? where(s.x(), s.grad, 0) : Tensor(),
                       s.wants(2) ? where(s.x(), 0, s.grad) : Tensor()};
      });
}

Tensor mask_where(const Tensor& x, const Tensor& mask, const Value& value) {
  const Tensor filler = converted("mask_where", Internals::tensor(value), x.dtype());
  for (const Tensor& spread : {mask, filler}) {
    naming("mask_where",
           [&] { return broadcast_strides(spread.shape(), spread.strides(), x.shape()); });
  }
  return where(mask, filler, x);
}

Tensor clamp(const Tensor& x, std::optional<Number> low, std::optional<Number> high) {
  require(low || high, "clamp", "it needs at least one bound");
  Tensors all = {x};
  for (const auto& bound : {low, high}) {
    if (bound) all.push_back(Internals::tensor(*bound));
  }
  return record(
      "clamp", Cost::kCheap, ops::kEverything, {x.astype(common_dtype("clamp", all))},
      [low, high](const Tensors& in) {
        const Tensor raised = low ? maximum(in[0], *low) : in[0];
        return high ? minimum(raised, *high) : raised;
      },
      [](const Saved& s) { return Tensors{where(s.x() == s.y(), s.grad, 0)}; });
}

Tensor leaky_relu(const Tensor& x, double slope) {
  require_floats("leaky_relu", x);
  return where(x > 0, x, x * slope);
}

}  // namespace teletensor
