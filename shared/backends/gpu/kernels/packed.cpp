// Products of a few rows with an NF4 or AWQ weight. They have too few results to fill a GPU, so
// each sum is cut into spans, and neighbouring threads take the spans that are neighbours in
// memory.

#include "shared/kernels/packed.h"

#include "shared/backends/gpu/kernels/launch.h"

namespace teletensor::gpu {
namespace {

// An output's codes are consecutive.
void nf4_linear(const Frame& frame, Run& run) {
  constexpr Index kSpan = 32;
  const kernels::PackedProduct<kernels::Nf4Reader> product(frame);
  const Index spans = divide_up(product.inputs, kSpan);
  const Index results = frame.outputs[0].count();
  const auto body = [=] TT_DEVICE(const Team& team, Index element) {
    const float total = team.reduce<float>(
        spans, [&](Index span) { return product.part(element, span * kSpan, kSpan); },
        Combine<ops::Sum>());
    if (team.leads()) product.y.set(element, total);
  };
  Launch(run).teams(results, team_for(results, spans, true, run.warp_size()), body);
}

// An input's codes are consecutive.
void awq_linear(const Frame& frame, Run& run) {
  const kernels::PackedProduct<kernels::AwqReader> product(frame);
  const Index results = frame.outputs[0].count();
  const Index span =
      std::max<Index>(divide_up(product.inputs, divide_up(kManyThreads, results)), 32);
  const Index spans = divide_up(product.inputs, span);
  float* const parts = run.scratch_for<float>(spans * results);
  const Launch launch(run);
  launch(kernels::counting(spans * results), span, [=] TT_DEVICE(Offsets<1> at) {
    parts[at[0]] = product.part(at[0] % results, at[0] / results * span, span);
  });
  launch(kernels::counting(results), spans, [=] TT_DEVICE(Offsets<1> at) {
    float total = 0;
    for (Index i = 0; i < spans; ++i) total += parts[(i * results) + at[0]];
    product.y.set(at[0], total);
  });
}

}  // namespace

Routine packed_routine(const ops::CheckedCall& call) {
  if (!is<ops::Nf4Linear>(call) && !is<ops::AwqLinear>(call)) return {};
  const auto kernel = is<ops::Nf4Linear>(call) ? nf4_linear : awq_linear;
  return [kernel](const Frame& frame, Run& run) {
    kernel(frame, run);
    return true;
  };
}

}  // namespace teletensor::gpu
