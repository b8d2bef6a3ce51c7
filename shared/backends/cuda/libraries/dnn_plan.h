// A DnnPlan is a cuDNN graph that is planned on its first run, and then kept.
#pragma once

#include "shared/backends/cuda/libraries/dnn_graph.h"
#include "shared/backends/cuda/libraries/libraries.h"

namespace teletensor::gpu {

class DnnPlan {
 public:
  // Whether cuDNN has an engine for what `make` returns, on tensors of that dtype and total size.
  template <class Make>
  bool prepare(const Make& make, DType dtype, Index elements, Run& run) {
    // Its fastest engines make channels-last copies.
    constexpr Index kSpareBytes = Index{128} << 20;
    const auto lock = run.gpu().lock_libraries();
    if (!tried_) {
      graph_ = make();
      planned_ = graph_.plan({NvidiaLibraries::of(run).dnn(run.stream())}, dtype != DType::kF32,
                             kSpareBytes + (elements * info(dtype).size_bytes));
      tried_ = true;
    }
    return planned_;
  }

  void execute(std::span<void* const> arguments, Run& run) const {
    void* const workspace = run.scratch(graph_.workspace_bytes());
    const auto lock = run.gpu().lock_libraries();
    graph_.execute(NvidiaLibraries::of(run).dnn(run.stream()), arguments, workspace);
  }

 private:
  bool tried_ = false;
  bool planned_ = false;
  DnnGraph graph_;
};

}  // namespace teletensor::gpu
