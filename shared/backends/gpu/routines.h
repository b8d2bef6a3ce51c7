// These are the ways that the GPU backend has of running an op. Each function returns a routine
// for the calls that it can speed up, and nothing for the rest. It is asked only if no input is
// empty.
#pragma once

#include <functional>

#include "shared/backends/gpu/run.h"
#include "shared/ops/core/table.h"

namespace teletensor::gpu {

using kernels::Frame;

// It may decline a call, and the op's shared kernel then runs. Several threads may run it at once.
using Routine = std::function<bool(const Frame&, Run&)>;

// For what only one vendor's libraries do. It is asked first.
Routine vendor_routine(const ops::CheckedCall& call);

Routine elementwise_routine(const ops::CheckedCall& call);
Routine copying_routine(const ops::CheckedCall& call);
Routine reduction_routine(const ops::CheckedCall& call);
Routine row_routine(const ops::CheckedCall& call);
Routine sorting_routine(const ops::CheckedCall& call);
Routine resampling_routine(const ops::CheckedCall& call);
Routine matmul_routine(const ops::CheckedCall& call);
Routine packed_routine(const ops::CheckedCall& call);
Routine attention_routine(const ops::CheckedCall& call);
Routine fft_routine(const ops::CheckedCall& call);

void run_shared_kernel(const ops::CheckedCall& call, const Frame& frame, Run& run);

template <class Op>
bool is(const ops::CheckedCall& call) {
  return call.info().name == Op::info.name;
}

// What `make(Op())` gives for the call's op, if that is in the list.
template <class... Ops, class Make>
Routine routine_among(ops::OpList<Ops...> /*ops*/, const ops::CheckedCall& call, const Make& make) {
  Routine found;
  ((is<Ops>(call) ? void(found = make(Ops())) : void()), ...);
  return found;
}

}  // namespace teletensor::gpu
