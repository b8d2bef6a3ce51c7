#include "shared/backends/gpu/libraries/matmul.h"

#include "shared/backends/gpu/kernels/steps.h"
#include "shared/backends/gpu/routines.h"
#include "shared/kernels/indexing.h"

namespace teletensor::gpu {
namespace {

// The libraries' kernels put the batch on an axis of the grid that goes no further.
constexpr Index kMaxBatch = 65535;

bool multiply_in_place(const Array& result, const Array& a, const Array& b, Run& run) {
  const std::array arrays = {&result, &a, &b};
  std::array<BlasMatrix, 3> each;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const std::optional<BlasMatrix> matrix = blas_transpose_of(*arrays[i]);
    if (!matrix) return false;
    each[i] = *matrix;
  }
  const Walk<3> batches = product_batches(a, b, result);
  const auto lock = run.gpu().lock_libraries();
  bool able = true;
  batches.rows(0, batches.count, [&](Offsets<3> first, Index length) {
    for (Index done = 0; able && done < length; done += kMaxBatch) {
      const auto operand = [&](int i) {
        const Index stride = batches.step()[i];
        return Matrices{kernels::advanced(*arrays[i], first[i] + (done * stride)), arrays[i]->dtype,
                        each[i], stride};
      };
      able = run.gpu().libraries().multiply(operand(2), operand(1), operand(0),
                                            std::min(kMaxBatch, length - done), run);
    }
  });
  return able;
}

}  // namespace

void multiply(const Array& result, const Array& a, const Array& b, Run& run) {
  const Array left = needs_packing(a, result) ? packed(a, run) : a;
  const Array right = needs_packing(b, result) ? packed(b, run) : b;
  if (!multiply_in_place(result, left, right, run)) multiply_plainly(result, left, right, run);
}

Routine matmul_routine(const ops::CheckedCall& call) {
  if (!is<ops::Matmul>(call) || !kFloats.contains(call.dtype)) return {};
  return [](const Frame& frame, Run& run) {
    multiply(frame.outputs[0], frame.array(0), frame.array(1), run);
    return true;
  };
}

}  // namespace teletensor::gpu
