// These kernels move elements. Each index is checked before it is used.
#pragma once

#include "shared/kernels/elementwise.h"
#include "shared/ops/core/indexing.h"

namespace teletensor::kernels {

inline void* advanced(const Array& array, Index elements) {
  return static_cast<char*>(array.data) + (elements * info(array.dtype).size_bytes);
}

template <class W, class Launch>
void compute(ops::Flip /*op*/, const Frame& frame, Launch& launch) {
  Array backwards = frame.array(0);
  Shape strides(backwards.strides.begin(), backwards.strides.end());
  for (const Index axis : frame.integers(1)) {
    backwards.data = advanced(backwards, (backwards.sizes[axis] - 1) * strides[axis]);
    strides[axis] = -strides[axis];
  }
  backwards.strides = strides;
  copy(frame.outputs[0], backwards, launch);
}

// Calls `copy_part(to, from)` for each part of a concatenation.
template <class CopyPart>
void each_part(const Frame& frame, const CopyPart& copy_part) {
  const std::size_t axis = frame.integer(1);
  Array to = frame.outputs[0];
  for (std::size_t i = 0; i < frame.list(0).size(); ++i) {
    to.sizes = frame.array(i).sizes;
    copy_part(to, frame.array(i));
    to.data = advanced(to, to.sizes[axis] * to.strides[axis]);
  }
}

template <class W, class Launch>
void compute(ops::Concatenate /*op*/, const Frame& frame, Launch& launch) {
  each_part(frame, [&](const Array& to, const Array& from) { copy(to, from, launch); });
}

template <class Launch>
Fault* index_fault(Index size, Launch& launch) {
  return launch.fault(ErrorKind::kIndex, describe_bad_index(size));
}

template <class Launch>
void gather(const Frame& frame, Launch& launch) {
  const Array& source = frame.array(0);
  const Array& result = frame.outputs[0];
  const std::size_t axis = frame.integer(1);
  const Index size = source.sizes[axis];
  const Index stride = source.strides[axis];
  const auto* const indices = static_cast<const Index*>(frame.array(2).data);
  const Elements<Index> x = bits_of(source);
  const Elements<Index> y = bits_of(result);
  Fault* const fault = index_fault(size, launch);
  launch(walk(result.sizes, result.strides, frame.array(2).strides,
              with_axis(source.strides, axis, 0)),
         2, [=] TT_HOST_DEVICE(Offsets<3> at) {
           const Index index = indices[at[1]];
           if (index < 0 || index >= size) return fault->raise(index);
           y.set(at[0], x[at[2] + (index * stride)]);
         });
}

template <class W, class Launch>
void compute(ops::Gather /*op*/, const Frame& frame, Launch& launch) {
  gather(frame, launch);
}

// One body takes a whole fiber of indices, so repeated ones need no atomics and the last one wins.
template <class W, class Launch>
void compute(ops::Scatter /*op*/, const Frame& frame, Launch& launch) {
  const Array& result = frame.outputs[0];
  const Array& places = frame.array(2);
  const std::size_t axis = frame.integer(1);
  copy(result, frame.array(0), launch);
  if (places.count() == 0) return;
  const Index size = result.sizes[axis];
  const Index length = places.sizes[axis];
  const Offsets<3> step{{result.strides[axis], places.strides[axis], frame.array(3).strides[axis]}};
  const bool add = frame.flag(4);
  const auto* const indices = static_cast<const Index*>(places.data);
  const Elements<W> values(frame.array(3));
  const Elements<W> y(result);
  Fault* const fault = index_fault(size, launch);
  launch(walk(with_axis(places.sizes, axis, 1), result.strides, places.strides,
              frame.array(3).strides),
         length, [=] TT_HOST_DEVICE(Offsets<3> at) {
           for (Index i = 0; i < length; ++i) {
             const Index index = indices[at[1] + (i * step[1])];
             if (index < 0 || index >= size) return fault->raise(index);
             const Index to = at[0] + (index * step[0]);
             const W value = values[at[2] + (i * step[2])];
             y.set(to, add ? ops::plus(y[to], value) : value);
           }
         });
}

}  // namespace teletensor::kernels
