// The plugin cuda-kernels, which driver/plugin.cpp loads.

#include "shared/backends/cuda/driver/nvidia_driver.h"
#include "shared/backends/cuda/plan/architectures.h"
#include "shared/backends/gpu/backend.h"

namespace teletensor::gpu {
namespace {

constexpr std::array kArchitectures = {TELETENSOR_CUDA_ARCHITECTURES};

class CudaKernels final : public KernelsPlugin {
 public:
  void check_gpu(std::uint32_t index) override {
    const GpuInfo& gpu = require_gpu(index);
    // Within a major version, a driver runs what a later toolkit has compiled.
    const int supported = find_nvidia_driver()->cuda_version;
    if (supported / 1000 < CUDART_VERSION / 1000) {
      throw Error(ErrorKind::kUnsupported, "the NVIDIA driver is too old: it supports CUDA ",
                  format_cuda_version(supported), ", and this build needs ", CUDART_VERSION / 1000,
                  ".0; upgrade the driver, or build with an older toolkit");
    }
    if (!can_run(gpu.architecture, kArchitectures)) {
      throw Error(ErrorKind::kUnsupported, "this build has no code for cuda:", index, " (",
                  printable(gpu.name), ", sm_", gpu.architecture, "); ",
                  gpu.architecture < 75
                      ? "it needs sm_75 or later"
                      : concat("build with -Dgpu_architectures=", gpu.architecture));
    }
  }
};

}  // namespace
}  // namespace teletensor::gpu

TELETENSOR_PLUGIN(teletensor::gpu::CudaKernels)
