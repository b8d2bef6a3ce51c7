// These kernels do folds, scans, searches and sorts. One body takes a whole fiber: the elements
// that make one result.
#pragma once

#include "shared/kernels/frame.h"
#include "shared/ops/core/reductions.h"

namespace teletensor::kernels {

// The fibers along one axis of an op's first input and its result.
struct Fibers {
  Fibers(const Frame& frame, std::size_t axis)
      : length(frame.array(0).sizes[axis]),
        stride(frame.array(0).strides[axis]),
        result_stride(frame.outputs[0].rank() > axis ? frame.outputs[0].strides[axis] : 0) {}

  // Gives each fiber's start in the result, then in the input.
  static Walk<2> starts(const Frame& frame, std::size_t axis) {
    const Array& x = frame.array(0);
    const Array& y = frame.outputs[0];
    return walk(without_axis(x.sizes, axis),
                y.rank() == x.rank() ? without_axis(y.strides, axis)
                                     : Shape(y.strides.begin(), y.strides.end()),
                without_axis(x.strides, axis));
  }

  Index length;
  Index stride;
  Index result_stride;
};

// A reduction's input, split into the axes that it keeps and those that it folds.
struct Split {
  explicit Split(const Frame& frame) {
    const Array& x = frame.array(0);
    const std::vector<bool> chosen = ops::chosen_axes(frame, 1, frame.tensor(0));
    for (std::size_t axis = 0; axis < x.rank(); ++axis) {
      (chosen[axis] ? folded_strides : kept_strides).push_back(x.strides[axis]);
      if (chosen[axis]) folded_sizes.push_back(x.sizes[axis]);
    }
  }

  Shape kept_strides;
  Shape folded_sizes;
  Shape folded_strides;
};

template <class Op>
constexpr int identity_of() {
  if constexpr (requires { Op::kIdentity; }) return Op::kIdentity;
  return 0;
}

template <class W, class Op, class Launch>
void fold(const Frame& frame, Launch& launch) {
  using Wide = Accumulator<W>;
  const Array& result = frame.outputs[0];
  const Split split(frame);
  const Walk<1> fiber = walk(split.folded_sizes, split.folded_strides);
  const Elements<W> x(frame.array(0));
  const Elements<W> y(result);
  constexpr int kOfNone = identity_of<Op>();
  launch(walk(result.sizes, result.strides, split.kept_strides), fiber.count,
         [=] TT_HOST_DEVICE(Offsets<2> at) {
           Wide total = fiber.count == 0 ? Wide(kOfNone) : Wide(x[at[1]]);
           fiber.points(1, fiber.count,
                        [&](Offsets<1> i) { total = Op::combine(total, Wide(x[at[1] + i[0]])); });
           y.set(at[0], W(std::is_same_v<Op, ops::Mean> ? total / Wide(fiber.count) : total));
         });
}

template <class W, class Op, class Launch>
void scan(const Frame& frame, Launch& launch) {
  using Wide = Accumulator<W>;
  const Fibers fibers(frame, frame.integer(1));
  const Elements<W> x(frame.array(0));
  const Elements<W> y(frame.outputs[0]);
  launch(Fibers::starts(frame, frame.integer(1)), fibers.length, [=] TT_HOST_DEVICE(Offsets<2> at) {
    Wide total = Op::kIdentity;
    for (Index i = 0; i < fibers.length; ++i) {
      total = Op::combine(total, Wide(x[at[1] + (i * fibers.stride)]));
      y.set(at[0] + (i * fibers.result_stride), W(total));
    }
  });
}

template <class W, class Op, class Launch>
void search(const Frame& frame, Launch& launch) {
  const Fibers fibers(frame, frame.integer(1));
  const bool running = frame.outputs[0].rank() == frame.array(0).rank();
  const Elements<W> x(frame.array(0));
  auto* const found = static_cast<Index*>(frame.outputs[0].data);
  launch(Fibers::starts(frame, frame.integer(1)), fibers.length, [=] TT_HOST_DEVICE(Offsets<2> at) {
    Index place = 0;
    W best = x[at[1]];
    for (Index i = 0; i < fibers.length; ++i) {
      if (const W next = x[at[1] + (i * fibers.stride)]; Op::replaces(next, best)) {
        best = next;
        place = i;
      }
      if (running) found[at[0] + (i * fibers.result_stride)] = place;
    }
    if (!running) found[at[0]] = place;
  });
}

template <class Op>
concept Folding = requires { Op::combine(0.0, 0.0); };

template <class Op>
concept Searching = requires { Op::replaces(0.0, 0.0); };

template <class W, Folding Op, class Launch>
void compute(Op /*op*/, const Frame& frame, Launch& launch) {
  if constexpr (Op::info.parameters == ops::kOverAxes) {
    fold<W, Op>(frame, launch);
  } else {
    scan<W, Op>(frame, launch);
  }
}

template <class W, Searching Op, class Launch>
void compute(Op /*op*/, const Frame& frame, Launch& launch) {
  search<W, Op>(frame, launch);
}

// A heap of one fiber's indices, in the result's own memory, with the one that sorts last on top.
template <class W>
struct IndexHeap {
  TT_HOST_DEVICE Index& slot(Index i) const { return slots[i * slot_stride]; }

  TT_HOST_DEVICE bool before(Index i, Index j) const {
    const W a = x[start + ((descending ? j : i) * stride)];
    const W b = x[start + ((descending ? i : j) * stride)];
    if (ops::is_nan(a) != ops::is_nan(b)) return ops::is_nan(b);
    return a < b || (!(a > b) && i < j);
  }

  // Puts `index` at `hole`, or below it among the first `size` slots.
  TT_HOST_DEVICE void sink(Index index, Index hole, Index size) const {
    for (Index child = (2 * hole) + 1; child < size; hole = child, child = (2 * child) + 1) {
      if (child + 1 < size && before(slot(child), slot(child + 1))) ++child;
      if (!before(index, slot(child))) break;
      slot(hole) = slot(child);
    }
    slot(hole) = index;
  }

  Elements<W> x;
  Index start = 0;
  Index stride = 0;
  Index* slots = nullptr;
  Index slot_stride = 0;
  bool descending = false;
};

// A heap sort that keeps only the first `count`: O(length * log count), with no other memory.
template <class W, class Launch>
void compute(ops::Argsort /*op*/, const Frame& frame, Launch& launch) {
  const Fibers fibers(frame, frame.integer(1));
  const Index count = frame.integer(2);
  const bool descending = frame.flag(3);
  const Elements<W> x(frame.array(0));
  auto* const order = static_cast<Index*>(frame.outputs[0].data);
  launch(Fibers::starts(frame, frame.integer(1)), fibers.length, [=] TT_HOST_DEVICE(Offsets<2> at) {
    const IndexHeap<W> heap{x,         at[1], fibers.stride, order + at[0], fibers.result_stride,
                            descending};
    for (Index i = count - 1; i >= 0; --i) heap.sink(i, i, count);
    for (Index i = count; i < fibers.length; ++i) {
      if (heap.before(i, heap.slot(0))) heap.sink(i, 0, count);
    }
    for (Index size = count - 1; size > 0; --size) {
      const Index displaced = heap.slot(size);
      heap.slot(size) = heap.slot(0);
      heap.sink(displaced, 0, size);
    }
  });
}

}  // namespace teletensor::kernels
