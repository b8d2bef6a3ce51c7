// These are cuBLASLt and cuDNN, and the routines that only they have.
#pragma once

#include <cublasLt.h>
#include <cudnn.h>

#include "shared/backends/gpu/routines.h"

namespace teletensor::gpu {

class NvidiaLibraries final : public Libraries {
 public:
  static NvidiaLibraries& of(Run& run) {
    return static_cast<NvidiaLibraries&>(run.gpu().libraries());
  }

  void start() override;
  bool multiply(const Matrices& left, const Matrices& right, const Matrices& result,
                std::int32_t count, Run& run) override;

  cudnnHandle_t dnn(cudaStream_t stream);

 private:
  cublasLtHandle_t blas();

  Owned<cublasLtHandle_t, cublasLtDestroy> blas_;
  Owned<cudnnHandle_t, cudnnDestroy> dnn_;
};

Routine convolution_routine(const ops::CheckedCall& call);
Routine fused_attention_routine(const ops::CheckedCall& call);

}  // namespace teletensor::gpu
