// Every shared kernel as a CUDA launch. Compiling this shows that their bodies are valid device
// code.

#include "shared/kernels/table.h"

namespace teletensor::kernels {

template <int N, class Body>
__global__ void each_point_of(Walk<N> walk, Body body) {
  const Index threads = Index(gridDim.x) * blockDim.x;
  for (Index i = (Index(blockIdx.x) * blockDim.x) + threadIdx.x; i < walk.count; i += threads)
    body(walk.at(i));
}

struct GridLaunch {
  template <int N, class Body>
  void operator()(const Walk<N>& walk, Index /*cost*/, const Body& body) const {
    each_point_of<<<1024, 256>>>(walk, body);
  }

  void* scratch(std::uint64_t size_bytes);
  Fault* fault(ErrorKind kind, std::string message);
};

template void run(const ops::CheckedCall&, const Frame&, GridLaunch&);

}  // namespace teletensor::kernels
