// These kernels do direct convolution and its two gradients. Each body sums one element of its
// result.
#pragma once

#include "shared/kernels/image.h"

namespace teletensor::kernels {

// Finds the input position that an output position reads through a tap of the kernel. It is false
// in the padding.
TT_HOST_DEVICE inline bool input_of(const ops::Windows& windows, const Index (&output)[3],
                                    const Index (&tap)[3], Index (&input)[3]) {
  for (int axis = 0; axis < 3; ++axis) {
    const ops::Window& window = windows.axes[axis];
    input[axis] = (output[axis] * window.stride) - window.padding + (tap[axis] * window.dilation);
    if (input[axis] < 0 || input[axis] >= window.input) return false;
  }
  return true;
}

// The reverse. It is false if no output reads that input through that tap.
TT_HOST_DEVICE inline bool output_of(const ops::Windows& windows, const Index (&input)[3],
                                     const Index (&tap)[3], Index (&output)[3]) {
  for (int axis = 0; axis < 3; ++axis) {
    const ops::Window& window = windows.axes[axis];
    const Index start = input[axis] + window.padding - (tap[axis] * window.dilation);
    output[axis] = start / window.stride;
    if (start < 0 || start % window.stride != 0 || output[axis] >= window.output) return false;
  }
  return true;
}

template <class W>
struct Convolved {
  Convolved(const ops::Convolution& geometry, const Array& input, const Array& weights,
            const Array& output)
      : x(input),
        w(weights),
        y(output),
        x_image(input),
        w_image(weights),
        y_image(output),
        windows(geometry.windows),
        inputs(geometry.inputs_per_group),
        outputs(geometry.outputs_per_group) {}

  template <class Visit>
  TT_HOST_DEVICE void each_tap(const Visit& visit) const {
    each_point(w_image.sizes[2], w_image.sizes[3], w_image.sizes[4], visit);
  }

  // The dot product of two runs of `count` elements.
  TT_HOST_DEVICE static W dot(Elements<W> a, Index a_at, Index a_step, Elements<W> b, Index b_at,
                              Index b_step, Index count) {
    W total = 0;
    for (Index i = 0; i < count; ++i) total += a[a_at + (i * a_step)] * b[b_at + (i * b_step)];
    return total;
  }

  Elements<W> x, w, y;
  Image x_image, w_image, y_image;
  ops::Windows windows;
  Index inputs, outputs;  // Channels in each group.
};

template <class W, class Launch>
void compute(ops::Conv /*op*/, const Frame& frame, Launch& launch) {
  const Convolved<W> c(ops::Conv::geometry(frame), frame.array(0), frame.array(1),
                       frame.outputs[0]);
  const Source<W> bias = frame.source<W>(2);
  const Index bias_step = frame.is_tensor(2) ? frame.array(2).strides[0] : 0;
  launch(counting(frame.outputs[0].count()), c.inputs * c.w_image.channel_elements(),
         [=] TT_HOST_DEVICE(Offsets<1> at) {
           const Place out = c.y_image.place_of(at[0]);
           double total = bias[out.channel * bias_step];
           c.each_tap([&](const Index(&tap)[3]) {
             Index in[3] = {};
             if (!input_of(c.windows, out.spatial, tap, in)) return;
             total += c.dot(c.x, c.x_image.offset(out.item, out.channel / c.outputs * c.inputs, in),
                            c.x_image.strides[1], c.w, c.w_image.offset(out.channel, 0, tap),
                            c.w_image.strides[1], c.inputs);
           });
           c.y.set(at[0], W(total));
         });
}

template <class W, class Launch>
void compute(ops::ConvTranspose /*op*/, const Frame& frame, Launch& launch) {
  const Convolved<W> c(ops::ConvTranspose::geometry(frame), frame.outputs[0], frame.array(1),
                       frame.array(0));
  launch(counting(frame.outputs[0].count()), c.outputs * c.w_image.channel_elements(),
         [=] TT_HOST_DEVICE(Offsets<1> at) {
           const Place in = c.x_image.place_of(at[0]);
           const Index first = in.channel / c.inputs * c.outputs;
           double total = 0;
           c.each_tap([&](const Index(&tap)[3]) {
             Index out[3] = {};
             if (!output_of(c.windows, in.spatial, tap, out)) return;
             total += c.dot(c.y, c.y_image.offset(in.item, first, out), c.y_image.strides[1], c.w,
                            c.w_image.offset(first, in.channel % c.inputs, tap),
                            c.w_image.strides[0], c.outputs);
           });
           c.x.set(at[0], W(total));
         });
}

template <class W, class Launch>
void compute(ops::ConvWeightGradient /*op*/, const Frame& frame, Launch& launch) {
  const Convolved<W> c(ops::ConvWeightGradient::geometry(frame), frame.array(0), frame.outputs[0],
                       frame.array(1));
  const Index batch = c.x_image.sizes[0];
  launch(counting(frame.outputs[0].count()), batch * c.y_image.channel_elements(),
         [=] TT_HOST_DEVICE(Offsets<1> at) {
           const Place weight = c.w_image.place_of(at[0]);
           const Index channel = (weight.item / c.outputs * c.inputs) + weight.channel;
           double total = 0;
           each_point(batch > 0 ? c.y_image.sizes[2] : 0, c.y_image.sizes[3], c.y_image.sizes[4],
                      [&](const Index(&out)[3]) {
                        Index in[3] = {};
                        if (!input_of(c.windows, out, weight.spatial, in)) return;
                        total += c.dot(c.x, c.x_image.offset(0, channel, in), c.x_image.strides[0],
                                       c.y, c.y_image.offset(0, weight.item, out),
                                       c.y_image.strides[0], batch);
                      });
           c.w.set(at[0], W(total));
         });
}

}  // namespace teletensor::kernels
