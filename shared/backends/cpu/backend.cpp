// The cpu backend: the host backend with threads, a caching allocator, and tuned routines.

#include <dnnl.h>
#include <omp.h>

#include "shared/backends/cpu/routines.h"
#include "shared/backends/plugin.h"

namespace teletensor::cpu {
namespace {

class CpuBackend final : public host::HostBackend {
 public:
  explicit CpuBackend(const BackendOptions& options)
      : HostBackend(std::max<std::size_t>(options.devices.size(), 1)),
        threads_(int(options.threads)) {}

  std::unique_ptr<Buffer> allocate(DeviceId /*device*/, std::uint64_t size_bytes) override {
    const std::shared_ptr<void> memory = cpu::allocate(size_bytes);
    return borrow(memory.get(), size_bytes, memory);
  }

  void release_cached_memory() override { release_cached_blocks(); }

 private:
  Routine routine_for(const ops::CheckedCall& call, const Frame& shapes) override {
    // OpenMP keeps this for each calling thread. A worker prepares on the thread that it runs on.
    if (threads_ > 0) omp_set_num_threads(threads_);
    for (const auto find : {elementwise_routine, copying_routine, reduction_routine, fiber_routine,
                            large_matmul_routine, matmul_routine, packed_routine, attention_routine,
                            convolution_routine}) {
      if (Routine tuned = find(call, shapes)) return tuned;
    }
    return [&call](const Frame& frame) { host::run_shared_kernel(call, frame, divide); };
  }

  int threads_;
};

struct CpuPlugin final : Plugin {
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override {
    return std::make_unique<CpuBackend>(options);
  }

  void run_checks(const std::string& /*kind*/, const ReportFinding& report) override {
    const dnnl_version_t& version = *dnnl_version();
    report(Finding::kOk, "the cpu backend",
           concat("it has oneDNN ", version.major, ".", version.minor));
  }
};

}  // namespace
}  // namespace teletensor::cpu

TELETENSOR_PLUGIN(teletensor::cpu::CpuPlugin)
