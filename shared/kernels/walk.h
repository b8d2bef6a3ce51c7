// Each kernel is written once for every processor.
//
// A kernel is `compute<W>(op, frame, launch)`, where W is the type that it computes in. It runs on
// the host and calls `launch(walk, cost, body)`, which runs `body` once for each point of the walk,
// in any order and on any threads. `cost` is roughly how many elements one body touches. Bodies are
// trivially copyable and TT_HOST_DEVICE, so a launch can be a loop or a GPU's grid. A launch also
// has `scratch(bytes)` and `fault(kind, message)`, both valid until the op ends.
#pragma once

#include <array>

#include "shared/ops/core/op.h"
#include "shared/tensor/small_float.h"

namespace teletensor::kernels {

using Index = std::int64_t;

// One position in each of N tensors, in elements.
template <int N>
struct Offsets {
  Index values[N] = {};

  TT_HOST_DEVICE Index operator[](int i) const { return values[i]; }
};

// The points of a shape in row-major order, as seen by N tensors that each have their own strides.
// Axes that all of them cross in step are merged.
template <int N>
struct Walk {
  Walk(Sizes shape, const std::array<Sizes, N>& tensors) {
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      count *= shape[axis];
      if (shape[axis] == 1) continue;
      bool merges = true;
      for (int i = 0; i < N; ++i) merges &= steps[rank - 1][i] == tensors[i][axis] * shape[axis];
      if (!merges && sizes[rank - 1] != 1) sizes[rank++] = 1;
      sizes[rank - 1] *= shape[axis];
      for (int i = 0; i < N; ++i) steps[rank - 1].values[i] = tensors[i][axis];
    }
  }

  // A GPU divides several times faster in 32 bits. The offsets need 64 even then.
  TT_HOST_DEVICE Offsets<N> at(Index point) const {
    return count <= Index{UINT32_MAX} ? at_as(std::uint32_t(point)) : at_as(point);
  }

  template <class Point>
  TT_HOST_DEVICE Offsets<N> at_as(Point point) const {
    Offsets<N> found;
    for (int axis = rank - 1; axis > 0; --axis) {
      const Index position = point % Point(sizes[axis]);
      point /= Point(sizes[axis]);
      for (int i = 0; i < N; ++i) found.values[i] += position * steps[axis][i];
    }
    for (int i = 0; i < N; ++i) found.values[i] += Index(point) * steps[0][i];
    return found;
  }

  // What the offsets grow by along a row.
  TT_HOST_DEVICE Offsets<N> step() const { return steps[rank - 1]; }

  // Calls `visit(first, length)` for the rows, or parts of rows, between two points.
  template <class Visit>
  TT_HOST_DEVICE void rows(Index begin, Index end, const Visit& visit) const {
    while (begin < end) {
      const Index rest = sizes[rank - 1] - (begin % sizes[rank - 1]);
      const Index length = rest < end - begin ? rest : end - begin;
      visit(at(begin), length);
      begin += length;
    }
  }

  template <class Visit>
  TT_HOST_DEVICE void points(Index begin, Index end, const Visit& visit) const {
    rows(begin, end, [&, along = step()](Offsets<N> here, Index length) {
      for (; length > 0; --length) {
        visit(here);
        for (int i = 0; i < N; ++i) here.values[i] += along[i];
      }
    });
  }

  Index count = 1;
  int rank = 1;
  Index sizes[ops::kMaxCoreRank] = {1};
  Offsets<N> steps[ops::kMaxCoreRank];
};

template <class... Strides>
Walk<sizeof...(Strides)> walk(Sizes shape, const Strides&... strides) {
  return {shape, {Sizes(strides)...}};
}

// The numbers from 0 to `count`.
inline Walk<1> counting(Index count) { return walk(std::array{count}, std::array<Index, 1>{1}); }

// Strides that make a walk give the position along one axis.
inline Shape position_along(std::size_t axis, std::size_t rank) {
  return with_axis(Shape(rank), axis, 1);
}

// Where a body reports a bad value, such as an index out of range. It must then skip that element.
struct Fault {
  Index raised = 0;
  Index value = 0;

  TT_HOST_DEVICE void raise(Index bad) {
#ifdef TT_ON_GPU
    value = bad;
    raised = 1;
#else
    __atomic_store_n(&value, bad, __ATOMIC_RELAXED);
    __atomic_store_n(&raised, 1, __ATOMIC_RELAXED);
#endif
  }
};

}  // namespace teletensor::kernels
