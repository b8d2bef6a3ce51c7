// These are the tuned routines. Each function returns one for the calls that it can speed up, and
// nothing for the rest, which run the shared kernels on all threads.
#pragma once

#include "shared/backends/cpu/floats.h"

namespace teletensor::cpu {

Routine elementwise_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine copying_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine reduction_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine fiber_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine large_matmul_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine matmul_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine packed_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine attention_routine(const ops::CheckedCall& call, const Frame& shapes);
Routine convolution_routine(const ops::CheckedCall& call, const Frame& shapes);

template <class Op>
bool is(const ops::CheckedCall& call) {
  return call.info().name == Op::info.name;
}

}  // namespace teletensor::cpu
