// These kernels convert between floats and packed codes.
#pragma once

#include "shared/kernels/frame.h"
#include "shared/ops/core/creation.h"

namespace teletensor::kernels {

// What both directions share.
struct Scaling {
  explicit Scaling(const Frame& frame)
      : book(Codebook::of(QuantFormat(frame.integer(2)))),
        block(frame.integer(3)),
        scales(frame.array(1)),
        scale_stride(frame.array(1).strides[0]) {}

  TT_HOST_DEVICE float scale_of(Index i) const { return scales[i / block * scale_stride]; }

  Codebook book;
  Index block;
  Elements<float> scales;
  Index scale_stride;
};

template <class W, class Launch>
void compute(ops::Quantize /*op*/, const Frame& frame, Launch& launch) {
  const Scaling scaling(frame);
  const Elements<W> x(frame.array(0));
  const Index count = frame.array(0).sizes[0];
  const Index stride = frame.array(0).strides[0];
  const Elements<Index> packed(frame.outputs[0]);
  launch(counting(frame.outputs[0].count()), 16, [=] TT_HOST_DEVICE(Offsets<1> at) {
    Index byte = 0;
    Index i = at[0] * scaling.book.codes_per_byte();
    for (int shift = 0; shift < 8 && i < count; shift += scaling.book.bits, ++i) {
      byte |= scaling.book.encode(float(x[i * stride]) / scaling.scale_of(i)) << shift;
    }
    packed.set(at[0], byte);
  });
}

template <class W, class Launch>
void compute(ops::Dequantize /*op*/, const Frame& frame, Launch& launch) {
  const Scaling scaling(frame);
  const Array& result = frame.outputs[0];
  const Elements<Index> packed(frame.array(0));
  const Index stride = frame.array(0).strides[0];
  const Index first = frame.integer(6);
  const int per_byte_log2 = scaling.book.codes_per_byte() / 2;
  const Elements<W> y(result);
  launch(walk(result.sizes, result.strides, frame.integers(5)), 8,
         [=] TT_HOST_DEVICE(Offsets<2> at) {
           const Index i = first + at[1];
           const int bits = scaling.book.bits;
           const Index code =
               packed[(i >> per_byte_log2) * stride] >> (i % 8 * bits % 8) & ((1 << bits) - 1);
           y.set(at[0], scaling.book.decode(code) * scaling.scale_of(i));
         });
}

}  // namespace teletensor::kernels
