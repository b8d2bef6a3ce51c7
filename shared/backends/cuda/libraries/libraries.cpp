#include "shared/backends/cuda/libraries/libraries.h"

#include "shared/backends/cuda/libraries/dnn_graph.h"

namespace teletensor::gpu {

std::unique_ptr<Libraries> Libraries::make() { return std::make_unique<NvidiaLibraries>(); }

// cuDNN opens most of itself only when it is first used.
void NvidiaLibraries::start() {
  blas();
  dnn(default_stream());
}

cudnnHandle_t NvidiaLibraries::dnn(cudaStream_t stream) {
  if (!dnn_) {
    cudnnHandle_t handle = nullptr;
    check(cudnnCreate(&handle), "start");
    dnn_.reset(handle);
  }
  check(cudnnSetStream(dnn_.get(), stream), "start");
  return dnn_.get();
}

Routine vendor_routine(const ops::CheckedCall& call) {
  Routine routine = convolution_routine(call);
  return routine ? routine : fused_attention_routine(call);
}

}  // namespace teletensor::gpu
