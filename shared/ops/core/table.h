// This lists every core op, and has the check that turns a signature into a call of one.
#pragma once

#include "shared/ops/core/binary.h"
#include "shared/ops/core/creation.h"
#include "shared/ops/core/indexing.h"
#include "shared/ops/core/neural.h"
#include "shared/ops/core/packed.h"
#include "shared/ops/core/reductions.h"
#include "shared/ops/core/unary.h"
#include "shared/ops/core/windows.h"

namespace teletensor::ops {

inline constexpr auto kAllOps = kCreationOps + kUnaryOps + kBinaryOps + kReductionOps +
                                kIndexingOps + kNeuralOps + kWindowOps + kPackedOps;

// In the order of kAllOps.
std::span<const OpInfo* const> all_ops();

struct CheckedCall {
  std::size_t op;  // Its position in all_ops().
  DType dtype;
  Layouts outputs;

  const OpInfo& info() const { return *all_ops()[op]; }
};

// Checks the op's name and arguments, and works out its outputs. Errors name the op.
CheckedCall infer(const Signature& signature);

// The same, for a signature from elsewhere: it must also declare just those outputs.
CheckedCall check(const Signature& signature);

}  // namespace teletensor::ops
