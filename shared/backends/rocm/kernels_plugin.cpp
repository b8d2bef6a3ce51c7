// The plugin rocm-kernels, which plugin.cpp loads. It also lists the GPUs, since HIP decides which
// are visible and in what order, and its structures differ from one version to the next.

#include <algorithm>

#include "shared/backends/gpu/backend.h"
#include "shared/backends/gpu/gpu_info.h"
#include "shared/base/settings.h"

namespace teletensor::gpu {
namespace {

struct AmdGpu : GpuInfo {
  std::string target;  // Such as "gfx90a".
};

// A target may have features after it, as in "gfx90a:xnack-".
std::string without_features(const std::string& name) { return name.substr(0, name.find(':')); }

AmdGpu describe_gpu(int index) {
  hipDeviceProp_t told{};
  check(hipGetDeviceProperties(&told, index), "describe a GPU");
  // Many Radeons have no UUID.
  std::array<char, 32> address{};
  check(hipDeviceGetPCIBusId(address.data(), address.size(), index), "describe a GPU");
  const Figures properties = {
      {"warp_size", told.warpSize},
      {"multi_processor_count", told.multiProcessorCount},
      {"max_threads_per_block", told.maxThreadsPerBlock},
      {"max_threads_per_multi_processor", told.maxThreadsPerMultiProcessor},
      {"shared_memory_per_block", told.sharedMemPerBlock},
      {"L2_cache_size", told.l2CacheSize},
      {"clock_rate", told.clockRate},
      {"is_integrated", told.integrated},
      {"pci_domain_id", told.pciDomainID},
      {"pci_bus_id", told.pciBusID},
      {"pci_device_id", told.pciDeviceID},
  };
  return {{told.name, address.data(), told.totalGlobalMem, (10 * told.major) + told.minor,
           told.warpSize, false, properties},
          without_features(told.gcnArchName)};
}

const std::vector<AmdGpu>& all_gpus() {
  static const auto& kGpus = *[] {
    int count = 0;
    const hipError_t status = hipGetDeviceCount(&count);
    status == hipErrorNoDevice ? drop(status) : check(status, "find the GPUs");
    std::vector<AmdGpu> gpus;
    while (std::ssize(gpus) < count) gpus.push_back(describe_gpu(gpus.size()));
    return new std::vector(std::move(gpus));  // A tensor may outlive any static object.
  }();
  return kGpus;
}

const AmdGpu& amd_gpu(std::uint32_t index) {
  if (index < all_gpus().size()) return all_gpus()[index];
  throw Error(
      ErrorKind::kUnsupported, "there is no rocm:", index, ": HIP finds ",
      describe_count(all_gpus().size(), kKind), "; ",
      check_first_of({"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"},
                     "rocminfo"));
}

class RocmKernels final : public KernelsPlugin {
 public:
  std::uint32_t count_devices() override { return all_gpus().size(); }
  Figures measure_device(std::uint32_t index) override { return amd_gpu(index).properties; }

  DeviceInfo describe_device(std::uint32_t index) override {
    const AmdGpu& gpu = amd_gpu(index);
    return {concat(gpu.name, ", ", gpu.target), gpu.memory_bytes, gpu.architecture};
  }

  std::string describe_driver() override {
    int version = 0;
    check(hipRuntimeGetVersion(&version), "tell its version");
    return concat("AMD's driver, with HIP ", version / 1'00'00000, ".", version / 1'00000 % 100);
  }

  void check_gpu(std::uint32_t index) override {
    const AmdGpu& gpu = amd_gpu(index);
    const std::vector<std::string> built = split_list(TELETENSOR_AMD_ARCHITECTURES);
    if (std::ranges::count(built, gpu.target, without_features) > 0) return;
    throw Error(ErrorKind::kUnsupported, "this build has no code for rocm:", index, " (",
                printable(gpu.name), ", ", printable(gpu.target),
                "), only for " TELETENSOR_AMD_ARCHITECTURES "; build with -Dgpu_architectures=",
                printable(gpu.target), ", or leave that GPU out of HIP_VISIBLE_DEVICES");
  }
};

}  // namespace

const GpuInfo& require_gpu(std::uint32_t index) { return amd_gpu(index); }

}  // namespace teletensor::gpu

TELETENSOR_PLUGIN(teletensor::gpu::RocmKernels)
