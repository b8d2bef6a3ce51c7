// Convolution and its two gradients, by cuDNN.

#include "shared/backends/cuda/libraries/dnn_plan.h"
#include "shared/backends/gpu/kernels/steps.h"
#include "shared/backends/gpu/routines.h"

namespace teletensor::gpu {
namespace {

using Unknown = DnnGraph::Unknown;

template <class Op, Unknown Sought>
Routine convolving() {
  return [plan = std::make_shared<DnnPlan>()](const Frame& frame, Run& run) {
    const Array& result = frame.outputs[0];
    const auto make = [&] {
      return convolution_graph(Sought, DnnConvolution(Op::geometry(frame)), result.dtype);
    };
    const Index elements = frame.array(0).count() + frame.array(1).count() + result.count();
    if (!plan->prepare(make, result.dtype, elements, run)) return false;
    const auto input = [&](std::size_t i) {
      const Array& x = frame.array(i);
      const bool fits = is_contiguous(x.sizes, x.strides) && is_aligned(x.data, kDnnAlignment);
      return fits ? x.data : packed(x, run).data;
    };
    plan->execute(Sought == Unknown::kY   ? std::array{input(0), input(1), result.data}
                  : Sought == Unknown::kX ? std::array{result.data, input(1), input(0)}
                                          : std::array{input(0), result.data, input(1)},
                  run);
    if (frame.is_tensor(2)) add_bias(result, frame.array(2), run);
    return true;
  };
}

}  // namespace

Routine convolution_routine(const ops::CheckedCall& call) {
  if (is<ops::Conv>(call)) return convolving<ops::Conv, Unknown::kY>();
  if (is<ops::ConvTranspose>(call)) return convolving<ops::ConvTranspose, Unknown::kX>();
  if (is<ops::ConvWeightGradient>(call)) return convolving<ops::ConvWeightGradient, Unknown::kW>();
  return {};
}

}  // namespace teletensor::gpu
