// This is what the ops that work element by element, on broadcast arguments, have in common.
//
// `operator()` is the arithmetic of one element. A `gradient` is written in tensors: `s.grad` is
// the gradient of the result, `s.x()` or `s.a()` and `s.b()` are the inputs, and `s.y()` is the
// result. It may read only those that its `info` lists. An input may be a plain number, which
// `s.spread` turns into a tensor.
//
// To add an op, add it to unary.h or binary.h and to the list at the end there, name it in
// teletensor/elementwise.h, and give it a conformance case.
#pragma once

#include "shared/ops/core/arithmetic.h"
#include "shared/ops/core/op.h"

namespace teletensor::ops {

inline Layouts broadcast_all(const Arguments& call, DType dtype) {
  Shape sizes;
  for (std::size_t i = 0; i < call.count(); ++i) {
    if (call.is_tensor(i)) sizes = broadcast_shapes(sizes, call.sizes(i));
  }
  return {contiguous_layout(dtype, std::move(sizes))};
}

inline Layouts broadcast_to_bool(const Arguments& call, DType /*dtype*/) {
  return broadcast_all(call, DType::kBool);
}

constexpr OpInfo unary(std::string_view name, DTypes dtypes, std::string_view summary,
                       Uses uses = kNothing) {
  return {name, "data x", dtypes, broadcast_all, summary, name, uses};
}

constexpr OpInfo binary(std::string_view name, std::string_view aten, DTypes dtypes,
                        std::string_view summary, Uses uses = kNothing) {
  return {name, "value a, value b", dtypes, broadcast_all, summary, aten, uses};
}

constexpr OpInfo predicate(OpInfo info) {
  info.shape = broadcast_to_bool;
  return info;
}

template <class Op>
concept Unary = Op::info.parameters == "data x";

template <class Op>
concept Binary = Op::info.parameters == "value a, value b";

}  // namespace teletensor::ops
