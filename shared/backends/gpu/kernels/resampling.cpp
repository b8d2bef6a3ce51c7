// The gradients of pooling and interpolation, with a thread to each element. The shared kernel has
// one to each channel, which would leave a GPU idle.

#include "shared/kernels/resampling.h"

#include "shared/backends/gpu/kernels/launch.h"

namespace teletensor::gpu {
namespace {

// The outputs along one axis that read an input position. They are adjacent, since the taps of a
// later output are never further back.
template <class W>
class Readers {
 public:
  TT_DEVICE Readers(const ops::Window& window, Index input)
      : window_(window), input_(input), first_(first_past(input - 1, true)) {}

  TT_DEVICE Index first() const { return first_; }
  TT_DEVICE Index count() const { return first_past(input_, false) - first_; }

  // At an edge, several taps read the one position.
  TT_DEVICE W weight(Index output) const {
    const kernels::Taps<W> taps(window_, output);
    if (window_.sampling >= ops::Sampling::kSliding) return taps.weight(0);
    W total = 0;
    for (Index tap = 0; tap < taps.count(); ++tap)
      total += taps.position(tap) == input_ ? taps.weight(tap) : 0;
    return total;
  }

 private:
  // The first output whose first or last tap is after the position.
  TT_DEVICE Index first_past(Index position, bool last_tap) const {
    Index low = 0;
    for (Index high = window_.output; low < high;) {
      const Index middle = (low + high) / 2;
      const kernels::Taps<W> taps(window_, middle);
      if (taps.position(last_tap ? taps.count() - 1 : 0) > position) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  const ops::Window& window_;
  Index input_;
  Index first_;
};

template <class W>
void gather_windows(const ops::Windows& windows, const Frame& frame, Run& run) {
  const kernels::Image from(frame.array(0));
  const kernels::Image to(frame.outputs[0]);
  const Elements<W> y(frame.array(0));
  const Elements<W> x(frame.outputs[0]);
  const Launch launch(run);
  launch(kernels::counting(frame.outputs[0].count()), 64, [=] TT_DEVICE(Offsets<1> at) {
    const kernels::Place in = to.place_of(at[0]);
    const Readers<W> deep(windows.axes[0], in.spatial[0]);
    const Readers<W> down(windows.axes[1], in.spatial[1]);
    const Readers<W> across(windows.axes[2], in.spatial[2]);
    W total = 0;
    kernels::each_point(deep.count(), down.count(), across.count(), [&](const Index(&i)[3]) {
      const Index out[3] = {deep.first() + i[0], down.first() + i[1], across.first() + i[2]};
      total += deep.weight(out[0]) * down.weight(out[1]) * across.weight(out[2]) *
               y[from.offset(in.item, in.channel, out)];
    });
    x.set(at[0], total);
  });
}

template <class Op>
bool gradient(const Frame& frame, Run& run) {
  const ops::Windows windows = Op::Forward::geometry(frame, frame.integers(frame.count() - 1));
  const bool wide = frame.array(0).dtype == DType::kF64;
  (wide ? gather_windows<double> : gather_windows<float>)(windows, frame, run);
  return true;
}

}  // namespace

Routine resampling_routine(const ops::CheckedCall& call) {
  using Gradients =
      ops::OpList<ops::AvgPoolGradient, ops::AdaptiveAvgPoolGradient, ops::InterpolateGradient>;
  return routine_among(Gradients(), call, []<class Op>(Op) -> Routine { return gradient<Op>; });
}

}  // namespace teletensor::gpu
