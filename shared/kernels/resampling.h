// These kernels do pooling and interpolation. Along each axis an output position has a few taps,
// each an input position with a weight, and a window is every combination of the three axes' taps.
#pragma once

#include "shared/kernels/elementwise.h"
#include "shared/kernels/image.h"

namespace teletensor::kernels {

template <class W>
class Taps {
 public:
  TT_HOST_DEVICE Taps(const ops::Window& window, Index output) : last_(window.input - 1) {
    if (window.sampling == ops::Sampling::kSliding) {
      slide(window, output);
    } else if (window.sampling == ops::Sampling::kAdaptive) {
      first_ = output * window.input / window.output;
      count_ = ((((output + 1) * window.input) + window.output - 1) / window.output) - first_;
      weights_[0] = 1 / W(count_);
    } else if (window.sampling == ops::Sampling::kNearest) {
      // In float whatever the dtype, which decides the ties as PyTorch does.
      first_ = Index(float(output) * (float(window.input) / float(window.output)));
    } else {
      interpolate(window, output);
    }
  }

  TT_HOST_DEVICE Index count() const { return count_; }
  TT_HOST_DEVICE W weight(Index tap) const { return weights_[equal_weights_ ? 0 : tap]; }
  // Past an edge it is the edge.
  TT_HOST_DEVICE Index position(Index tap) const {
    return ops::smaller(ops::larger(first_ + (tap * step_), Index{0}), last_);
  }

 private:
  TT_HOST_DEVICE void slide(const ops::Window& window, Index output) {
    step_ = window.dilation;
    const Index start = (output * window.stride) - window.padding;
    const Index end = start + ((window.kernel - 1) * step_) + 1;
    first_ = start >= 0 ? start : start + ((step_ - 1 - start) / step_ * step_);
    count_ = ops::larger((ops::smaller(end, window.input) - first_ + step_ - 1) / step_, Index{0});
    const Index padded = ops::smaller(end, window.input + window.padding) - start;
    weights_[0] = 1 / W(window.count_padding ? padded : count_);
  }

  TT_HOST_DEVICE void interpolate(const ops::Window& window, Index output) {
    W source = (W(window.input) / W(window.output) * (W(output) + W(0.5))) - W(0.5);
    if (window.align_corners)
      source = output == 0 ? 0 : W(last_) / W(window.output - 1) * W(output);
    const bool cubic = window.sampling == ops::Sampling::kCubic;
    const W below = std::floor(source);
    equal_weights_ = false;
    count_ = cubic ? 4 : 2;
    first_ = Index(below) - (cubic ? 1 : 0);
    for (Index tap = 0; tap < count_; ++tap) {
      const W distance = std::fabs(source - below - W(cubic ? tap - 1 : tap));
      weights_[tap] = cubic ? keys_cubic(distance) : 1 - distance;
    }
  }

  // Keys's cubic kernel, with PyTorch's constant.
  TT_HOST_DEVICE static W keys_cubic(W d) {
    constexpr W kA = -0.75;
    return d <= 1 ? ((((kA + 2) * d) - (kA + 3)) * d * d) + 1
                  : kA * (((((d - 5) * d) + 8) * d) - 4);
  }

  Index last_;
  Index first_ = 0;
  Index count_ = 1;
  Index step_ = 1;
  bool equal_weights_ = true;
  W weights_[4] = {1};
};

// Calls `visit(input position, weight)` for each tap of an output position.
template <class W, class Visit>
TT_HOST_DEVICE void each_tap(const ops::Windows& windows, const Index (&output)[3],
                             const Visit& visit) {
  const Taps<W> z(windows.axes[0], output[0]);
  const Taps<W> y(windows.axes[1], output[1]);
  const Taps<W> x(windows.axes[2], output[2]);
  each_point(z.count(), y.count(), x.count(), [&](const Index(&tap)[3]) {
    const Index input[3] = {z.position(tap[0]), y.position(tap[1]), x.position(tap[2])};
    visit(input, z.weight(tap[0]) * y.weight(tap[1]) * x.weight(tap[2]));
  });
}

template <class W, class Launch>
void weigh_windows(const ops::Windows& windows, const Frame& frame, Launch& launch) {
  const Image from(frame.array(0));
  const Image to(frame.outputs[0]);
  const Elements<W> x(frame.array(0));
  const Elements<W> y(frame.outputs[0]);
  launch(counting(frame.outputs[0].count()), 64, [=] TT_HOST_DEVICE(Offsets<1> at) {
    const Place out = to.place_of(at[0]);
    double total = 0;
    each_tap<W>(windows, out.spatial, [&](const Index(&in)[3], W weight) {
      total += weight * x[from.offset(out.item, out.channel, in)];
    });
    y.set(at[0], W(total));
  });
}

// The transpose of that. One body takes a whole channel, so windows that overlap need no atomics.
template <class W, class Launch>
void spread_windows(const ops::Windows& windows, const Frame& frame, Launch& launch) {
  const Image from(frame.array(0));
  const Image to(frame.outputs[0]);
  const Elements<W> y(frame.array(0));
  const Elements<W> x(frame.outputs[0]);
  fill(frame.outputs[0], W(0), launch);
  launch(counting(to.sizes[0] * to.sizes[1]), from.channel_elements(),
         [=] TT_HOST_DEVICE(Offsets<1> at) {
           const Index item = at[0] / to.sizes[1];
           const Index channel = at[0] % to.sizes[1];
           each_point(from.sizes[2], from.sizes[3], from.sizes[4], [&](const Index(&out)[3]) {
             const W gradient = y[from.offset(item, channel, out)];
             each_tap<W>(windows, out, [&](const Index(&in)[3], W weight) {
               const Index place = to.offset(item, channel, in);
               x.set(place, x[place] + (weight * gradient));
             });
           });
         });
}

template <class W, class Launch>
void search_windows(const ops::Windows& windows, const Frame& frame, Launch& launch) {
  const Image from(frame.array(0));
  const Image to(frame.outputs[0]);
  const Elements<W> x(frame.array(0));
  const Elements<W> y(frame.outputs[0]);
  auto* const indices = static_cast<Index*>(frame.outputs[1].data);
  launch(counting(frame.outputs[0].count()), 64, [=] TT_HOST_DEVICE(Offsets<1> at) {
    const Place out = to.place_of(at[0]);
    W best = -INFINITY;
    Index found = -1;
    each_tap<W>(windows, out.spatial, [&](const Index(&in)[3], W /*weight*/) {
      const W next = x[from.offset(out.item, out.channel, in)];
      if (found >= 0 && next <= best) return;
      if (ops::is_nan(best) && !ops::is_nan(next)) return;
      best = next;
      found = (((in[0] * from.sizes[3]) + in[1]) * from.sizes[4]) + in[2];
    });
    y.set(at[0], best);
    indices[at[0]] = found < 0 ? 0 : found;  // A dilated window can miss the input altogether.
  });
}

template <class Op>
concept Resampling = requires(const ops::Arguments& call) { Op::geometry(call, Shape()); };

template <class W, Resampling Op, class Launch>
void compute(Op /*op*/, const Frame& frame, Launch& launch) {
  const ops::Windows windows = Op::geometry(frame, frame.sizes(0));
  if (frame.outputs[1].data != nullptr) return search_windows<W>(windows, frame, launch);
  weigh_windows<W>(windows, frame, launch);
}

template <class W, class Op, class Launch>
void compute(ops::GradientOf<Op> /*op*/, const Frame& frame, Launch& launch) {
  spread_windows<W>(Op::geometry(frame, frame.integers(frame.count() - 1)), frame, launch);
}

}  // namespace teletensor::kernels
