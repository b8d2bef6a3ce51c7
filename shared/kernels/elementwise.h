// These kernels make each element from the same element of their inputs.
#pragma once

#include "shared/kernels/frame.h"
#include "shared/ops/core/binary.h"
#include "shared/ops/core/creation.h"

namespace teletensor::kernels {

// The type that a result is stored from: bool goes through int64_t.
template <class Result>
using Stored = std::conditional_t<std::is_same_v<Result, bool>, std::int64_t, Result>;

template <class Op>
inline constexpr bool kDividesIntegers = requires { Op::kDividesIntegers; };

template <class W, class Op, class Launch>
void map_one(Op op, const Frame& frame, Launch& launch) {
  const Array& result = frame.outputs[0];
  const Elements<W> x(frame.array(0));
  const Elements<Stored<decltype(op(W()))>> y(result);
  launch(walk(result.sizes, result.strides, frame.array(0).strides), 4,
         [=] TT_HOST_DEVICE(Offsets<2> at) { y.set(at[0], op(x[at[1]])); });
}

template <class W, class Op, class Launch>
void map_two(Op op, const Frame& frame, Launch& launch) {
  const Array& result = frame.outputs[0];
  const Source<W> a = frame.source<W>(0);
  const Source<W> b = frame.source<W>(1);
  const Elements<Stored<decltype(op(W(), W()))>> y(result);
  constexpr bool kRefusesZero = kDividesIntegers<Op> && !ops::kIsReal<W>;
  Fault* const fault =
      kRefusesZero ? launch.fault(ErrorKind::kValue, "an integer is divided by") : nullptr;
  launch(walk(result.sizes, result.strides, frame.array(0).strides_for(result.sizes),
              frame.array(1).strides_for(result.sizes)),
         2, [=] TT_HOST_DEVICE(Offsets<3> at) {
           const W right = b[at[2]];
           if (kRefusesZero && right == 0) return fault->raise(0);
           y.set(at[0], op(a[at[1]], right));
         });
}

template <class W, ops::Unary Op, class Launch>
void compute(Op op, const Frame& frame, Launch& launch) {
  map_one<W>(op, frame, launch);
}

template <class W, ops::Binary Op, class Launch>
void compute(Op op, const Frame& frame, Launch& launch) {
  map_two<W>(op, frame, launch);
}

template <class W, class Launch>
void compute(ops::Where /*op*/, const Frame& frame, Launch& launch) {
  const Array& result = frame.outputs[0];
  const Elements<Index> condition(frame.array(0));
  const Source<W> a = frame.source<W>(1);
  const Source<W> b = frame.source<W>(2);
  const Elements<W> y(result);
  const auto strides = [&](std::size_t i) { return frame.array(i).strides_for(result.sizes); };
  launch(walk(result.sizes, result.strides, strides(0), strides(1), strides(2)), 2,
         [=] TT_HOST_DEVICE(Offsets<4> at) {
           y.set(at[0], condition[at[1]] != 0 ? a[at[2]] : b[at[3]]);
         });
}

// Bit for bit. `from` is broadcast.
template <class Launch>
void copy(const Array& to, const Array& from, Launch& launch) {
  const Elements<Index> x = bits_of(from);
  const Elements<Index> y = bits_of(to);
  launch(walk(to.sizes, to.strides, from.strides_for(to.sizes)), 1,
         [=] TT_HOST_DEVICE(Offsets<2> at) { y.set(at[0], x[at[1]]); });
}

template <class W, class Launch>
void fill(const Array& to, W value, Launch& launch) {
  const Elements<W> y(to);
  launch(walk(to.sizes, to.strides), 1, [=] TT_HOST_DEVICE(Offsets<1> at) { y.set(at[0], value); });
}

template <class From, class To, class Launch>
void convert(const Array& to, const Array& from, Launch& launch) {
  const Elements<From> x(from);
  const Elements<To> y(to);
  const bool to_bool = to.dtype == DType::kBool;
  launch(walk(to.sizes, to.strides, from.strides), 2, [=] TT_HOST_DEVICE(Offsets<2> at) {
    const From value = x[at[1]];
    y.set(at[0], to_bool ? To(value != 0) : ops::convert<To>(value));
  });
}

template <class W, class Launch>
void compute(ops::Cast /*op*/, const Frame& frame, Launch& launch) {
  const Array& result = frame.outputs[0];
  if (result.dtype == frame.array(0).dtype) return copy(result, frame.array(0), launch);
  with_compute_type(result.dtype,
                    [&]<class To>() { convert<W, To>(result, frame.array(0), launch); });
}

template <class W, class Launch>
void compute(ops::Assign /*op*/, const Frame& frame, Launch& launch) {
  if (frame.is_tensor(1)) return copy(frame.array(0), frame.array(1), launch);
  fill(frame.array(0), frame.number<W>(1), launch);
}

template <class W, class Launch>
void compute(ops::Full /*op*/, const Frame& frame, Launch& launch) {
  fill(frame.outputs[0], frame.number<W>(2), launch);
}

template <class W, class Launch>
void compute(ops::Arange /*op*/, const Frame& frame, Launch& launch) {
  using Wide = Accumulator<W>;
  const auto start = frame.number<Wide>(2);
  const auto step = frame.number<Wide>(3);
  const Elements<W> y(frame.outputs[0]);
  launch(counting(frame.outputs[0].count()), 1, [=] TT_HOST_DEVICE(Offsets<1> at) {
    y.set(at[0], W(ops::plus(start, ops::times(Wide(at[0]), step))));
  });
}

}  // namespace teletensor::kernels
