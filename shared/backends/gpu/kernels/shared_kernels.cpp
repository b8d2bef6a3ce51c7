// The shared kernels, compiled as grids.

#include "shared/backends/gpu/kernels/launch.h"
#include "shared/kernels/table.h"

namespace teletensor::gpu {

void run_shared_kernel(const ops::CheckedCall& call, const Frame& frame, Run& run) {
  Launch launch(run);
  kernels::run(call, frame, launch);
}

void multiply_plainly(const Array& result, const Array& a, const Array& b, Run& run) {
  Frame frame{std::span<const Argument>()};
  frame.slots = {{a}, {b}};
  frame.outputs[0] = result;
  Launch launch(run);
  kernels::run_op<ops::Matmul>(a.dtype, frame, launch);
}

}  // namespace teletensor::gpu
