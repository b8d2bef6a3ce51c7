// This table has the kernel of every core op, for one way of launching.
#pragma once

#include "shared/kernels/convolution.h"
#include "shared/kernels/fft.h"
#include "shared/kernels/indexing.h"
#include "shared/kernels/neural.h"
#include "shared/kernels/packed.h"
#include "shared/kernels/quantization.h"
#include "shared/kernels/random.h"
#include "shared/kernels/resampling.h"
#include "shared/ops/core/table.h"

namespace teletensor::kernels {

// One dtype that computes in W. Every set of dtypes in the table has it if it has any such.
template <class W>
inline constexpr DType kTypical = std::is_same_v<W, float>          ? DType::kF32
                                  : std::is_same_v<W, double>       ? DType::kF64
                                  : std::is_same_v<W, std::int64_t> ? DType::kI64
                                                                    : DType::kU64;

template <class Op, class Launch>
void run_op(DType dtype, const Frame& frame, Launch& launch) {
  with_compute_type(dtype, [&]<class W>() {
    if constexpr (Op::info.dtypes.contains(kTypical<W>)) compute<W>(Op(), frame, launch);
  });
}

template <class Launch, class... Ops>
constexpr auto kernels_of(ops::OpList<Ops...> /*ops*/) {
  return std::array{&run_op<Ops, Launch>...};
}

// Runs a checked call. At least one of the tensors that it writes must have elements.
template <class Launch>
void run(const ops::CheckedCall& call, const Frame& frame, Launch& launch) {
  static constexpr auto kKernels = kernels_of<Launch>(ops::kAllOps);
  kKernels[call.op](call.dtype, frame, launch);
}

}  // namespace teletensor::kernels
