// Softmax and the norms, with a team to each fiber.

#include "shared/backends/gpu/kernels/launch.h"
#include "shared/kernels/reductions.h"

namespace teletensor::gpu {
namespace {

using kernels::Fibers;

template <class W>
struct Exponentials {
  template <class Load>
  TT_DEVICE Exponentials(const Team& team, Index length, const Load& load)
      : top(team.reduce<W>(length, load, Combine<ops::Max>())),
        total(team.reduce<double>(
            length, [&](Index i) { return double(std::exp(load(i) - top)); },
            Combine<ops::Sum>())) {}

  W top;
  double total;  // Of exp(x - top).
};

template <class W>
void softmax(const Frame& frame, bool logarithm, Run& run) {
  const Fibers fibers(frame, frame.integer(1));
  const Walk<2> starts = Fibers::starts(frame, frame.integer(1));
  const Elements<W> x(frame.array(0));
  const Elements<W> y(frame.outputs[0]);
  const auto body = [=] TT_DEVICE(const Team& team, Index fiber) {
    const Offsets<2> at = starts.at(fiber);
    const auto input = [&](Index i) { return x[at[1] + (i * fibers.stride)]; };
    const Exponentials<W> sum(team, fibers.length, input);
    const W divisor = W(logarithm ? std::log(sum.total) : sum.total);
    team.each(fibers.length, [&](Index i) {
      const W shifted = input(i) - sum.top;
      y.set(at[0] + (i * fibers.result_stride),
            logarithm ? shifted - divisor : std::exp(shifted) / divisor);
    });
  };
  Launch(run).teams(starts.count,
                    team_for(starts.count, fibers.length, fibers.stride == 1, run.warp_size()),
                    body);
}

template <class W>
void normalize(const Frame& frame, bool centre, Run& run) {
  const std::size_t axis = frame.array(0).rank() - 1;
  const Fibers fibers(frame, axis);
  const Walk<2> starts = Fibers::starts(frame, axis);
  const auto epsilon = frame.number<double>(1);
  const Array shift = centre ? frame.array(3) : Array();
  const kernels::Source<W> weight{Elements<W>(frame.array(2)), 1};
  const kernels::Source<W> bias{Elements<W>(shift), 0};
  const Index weight_step = weight.tensor ? frame.array(2).strides[0] : 0;
  const Index bias_step = bias.tensor ? shift.strides[0] : 0;
  const Elements<W> x(frame.array(0));
  const Elements<W> y(frame.outputs[0]);
  const auto body = [=] TT_DEVICE(const Team& team, Index fiber) {
    const Offsets<2> at = starts.at(fiber);
    const auto input = [&](Index i) { return x[at[1] + (i * fibers.stride)]; };
    const auto mean_of = [&](const auto& load) {
      return team.reduce<double>(fibers.length, load, Combine<ops::Sum>()) / double(fibers.length);
    };
    const double exact_mean = centre ? mean_of(input) : 0;
    // In two parts, since most GPUs are slow in double.
    const W mean = W(exact_mean);
    const W rest = W(exact_mean - mean);
    const auto centred = [&](Index i) { return input(i) - mean - rest; };
    const double variance = mean_of([&](Index i) {
      const double distance = centred(i);
      return distance * distance;
    });
    const W scale = W(1 / std::sqrt(variance + epsilon));
    team.each(fibers.length, [&](Index i) {
      y.set(at[0] + i, (centred(i) * scale * weight[i * weight_step]) + bias[i * bias_step]);
    });
  };
  Launch(run).teams(starts.count,
                    team_for(starts.count, fibers.length, fibers.stride == 1, run.warp_size()),
                    body);
}

template <class W>
void weigh(const Array& weights, const Scores& given, Run& run) {
  const Array& mask = given.mask;
  const std::size_t last = weights.rank() - 1;
  const Index length = weights.sizes[last];
  const Walk<4> starts = kernels::walk(
      weights.sizes.first(last), weights.strides, given.scores.strides,
      mask.data ? mask.strides : weights.strides, kernels::position_along(last - 1, last));
  const Index mask_step = mask.data ? mask.strides[last] : 0;
  const Elements<W> bias(mask.dtype == DType::kBool ? Array() : mask);
  const Elements<Index> allowed(mask.dtype == DType::kBool ? mask : Array());
  const Elements<W> x(given.scores);
  const Elements<W> y(weights);
  const W scale = W(given.scale);
  const Index first_visible = given.causal ? given.first_query + 1 : length;
  const auto body = [=] TT_DEVICE(const Team& team, Index query) {
    const Offsets<4> at = starts.at(query);
    const Index visible = ops::smaller(first_visible + at[3], length);
    const auto score = [&](Index key) -> W {
      const Index in_mask = at[2] + (key * mask_step);
      if (allowed && allowed[in_mask] == 0) return -INFINITY;
      return (x[at[1] + key] * scale) + (bias ? bias[in_mask] : 0);
    };
    const Exponentials<W> sum(team, visible, score);
    const W total = W(sum.total);
    team.each(length, [&](Index key) {
      const bool hidden = key >= visible || sum.top == -INFINITY;
      y.set(at[0] + key, hidden ? 0 : std::exp(score(key) - sum.top) / total);
    });
  };
  Launch(run).teams(starts.count, team_for(starts.count, length, true, run.warp_size()), body);
}

}  // namespace

Routine row_routine(const ops::CheckedCall& call) {
  const bool wide = call.dtype == DType::kF64;
  const auto routine = [](auto kernel, bool variant) -> Routine {
    return [=](const Frame& frame, Run& run) {
      kernel(frame, variant, run);
      return true;
    };
  };
  if (is<ops::Softmax>(call) || is<ops::LogSoftmax>(call))
    return routine(wide ? softmax<double> : softmax<float>, is<ops::LogSoftmax>(call));
  if (is<ops::LayerNorm>(call) || is<ops::RmsNorm>(call))
    return routine(wide ? normalize<double> : normalize<float>, is<ops::LayerNorm>(call));
  return {};
}

void weigh_scores(const Array& weights, const Scores& scores, Run& run) {
  (weights.dtype == DType::kF64 ? weigh<double> : weigh<float>)(weights, scores, run);
}

}  // namespace teletensor::gpu
