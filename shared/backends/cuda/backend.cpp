// The cuda backend. It is built as the plugin cuda-kernels, which driver/plugin.cpp loads.

#include <map>

#include "shared/backends/cuda/driver/nvidia_driver.h"
#include "shared/backends/cuda/routines.h"
#include "shared/backends/frame_plan.h"
#include "shared/backends/plugin.h"

namespace teletensor::cuda {
namespace {

constexpr std::array kArchitectures = {TELETENSOR_CUDA_ARCHITECTURES};

struct CudaBuffer final : Buffer {
  CudaBuffer(NativeGpu& on, Pool::Memory own) : gpu(on), memory(std::move(own)) {}
  CudaBuffer(NativeGpu& on, std::uint64_t size_bytes) : CudaBuffer(on, on.allocate(size_bytes)) {}

  NativeGpu& gpu;
  Pool::Memory memory;
};

GpuAddress locate(Buffer& buffer) {
  const auto& own = static_cast<CudaBuffer&>(buffer);
  return {&own.gpu, own.memory.get()};
}

Routine find_routine(const ops::CheckedCall& call, const Signature& signature) {
  const auto is_empty = [](const Argument& argument) {
    return argument.tensor && argument.tensor->extent_bytes() == 0;
  };
  if (std::ranges::any_of(signature.arguments, is_empty)) return {};
  for (const auto find : {elementwise_routine, copying_routine, reduction_routine, row_routine,
                          sorting_routine, resampling_routine, matmul_routine, packed_routine,
                          convolution_routine, attention_routine, fft_routine}) {
    if (Routine routine = find(call)) return routine;
  }
  return {};
}

class CudaKernel final : public Kernel {
 public:
  CudaKernel(NativeGpu& gpu, const Signature& signature)
      : gpu_(gpu),
        is_seeded_(signature.seeded),
        plan_(signature),
        routine_(find_routine(plan_.call(), signature)) {}

  ~CudaKernel() override {
    const std::shared_lock<Gpu> may_block(gpu_);
    const OnGpu current(gpu_.index(), std::nothrow);
    routine_ = nullptr;  // With its libraries' plans.
  }

  void run(Call& call) override {
    require_own_target(call);
    Run run(gpu_);
    const Frame frame = plan_.bind(
        call,
        [this](std::uint64_t size_bytes) { return std::make_unique<CudaBuffer>(gpu_, size_bytes); },
        [&](Buffer& buffer, std::uint64_t offset_bytes, std::uint64_t size_bytes) {
          const auto& own = static_cast<CudaBuffer&>(buffer);
          char* const data = own.memory.get() + offset_bytes;
          return &own.gpu == &gpu_ ? data : run.fetch(own.gpu, data, size_bytes);
        });
    if (plan_.has_work() && (!routine_ || !routine_(frame, run)))
      run_shared_kernel(plan_.call(), frame, run);
    call.can_be_recorded = !is_seeded_ && run.is_self_contained();
    run.report_fault(plan_.call().info().name, call);
  }

 private:
  void require_own_target(const Call& call) const {
    if (!is<ops::Assign>(plan_.call())) return;
    Buffer* const target = std::get<View>(call.operands.front()).buffer;
    if (target != nullptr && locate(*target).gpu != &gpu_)
      throw Error(ErrorKind::kValue, "assign: its target is on another GPU; run it on that one");
  }

  NativeGpu& gpu_;
  bool is_seeded_;
  FramePlan plan_;
  Routine routine_;
};

class CudaRecorder final : public GpuRecorder {
 public:
  explicit CudaRecorder(NativeGpu& gpu) : GpuRecorder(gpu, locate), gpu_(gpu), arena_(gpu.pool()) {}

  std::unique_ptr<Buffer> alias(Buffer& buffer) override {
    return std::make_unique<CudaBuffer>(gpu_, Pool::Memory(locate(buffer).data, {}));
  }

 private:
  void use_own_memory(bool uses) override { gpu_.set_arena(uses ? &arena_ : nullptr); }

  NativeGpu& gpu_;
  Arena arena_;
};

class CudaBackend final : public GpuBackend {
 public:
  explicit CudaBackend(std::vector<DeviceName> devices)
      : GpuBackend(
            std::move(devices), [](std::uint32_t index) -> Gpu* { return &NativeGpu::open(index); },
            locate) {}

  // A pool doesn't tell which memory is new to it, so all is cleared. An op writes all of its
  // outputs.
  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override {
    auto& gpu = static_cast<NativeGpu&>(use(device));
    const std::shared_lock<Gpu> may_block(gpu);
    const OnGpu current(gpu.index());
    auto buffer = std::make_unique<CudaBuffer>(gpu, size_bytes);
    gpu.clear(buffer->memory.get(), size_bytes);
    return buffer;
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    return std::make_unique<CudaKernel>(static_cast<NativeGpu&>(use(signature.device)), signature);
  }

  std::unique_ptr<Recorder> recorder(DeviceId device) override {
    return std::make_unique<CudaRecorder>(static_cast<NativeGpu&>(use(device)));
  }

  // cuDNN opens most of itself only when it is first used.
  void try_libraries(DeviceId device) override {
    auto& gpu = static_cast<NativeGpu&>(use(device));
    const OnGpu current(gpu.index());
    const auto lock = gpu.lock_libraries();
    gpu.blas();
    gpu.dnn();
  }

 private:
  static Pool& pool_of(Gpu& gpu) { return static_cast<NativeGpu&>(gpu).pool(); }

  MemoryUse measure_memory(Gpu& gpu, std::uint32_t index) override {
    const OnGpu current(index);
    return pool_of(gpu).use();
  }

  void reset_peak(Gpu& gpu, std::uint32_t index) override {
    const OnGpu current(index);
    pool_of(gpu).reset_peak();
  }

  void cap_memory(Gpu& gpu, std::uint32_t index, std::uint64_t size_bytes) override {
    const OnGpu current(index);
    pool_of(gpu).cap(size_bytes);
  }

  void trim_memory(Gpu& gpu, std::uint32_t index) override {
    const std::shared_lock may_block(gpu);
    const OnGpu current(index);
    pool_of(gpu).trim();
  }
};

void require_code_for(std::uint32_t index) {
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

void require_memory_pools(std::uint32_t index) {
  if (require_gpu(index).has_memory_pools) return;
  throw Error(ErrorKind::kUnsupported, "cuda:", index,
              " has no memory pools, which the cuda backend allocates from; on a virtual GPU, have "
              "its host enable unified memory, or else use the LibTorch backend");
}

class KernelsPlugin final : public Plugin {
 public:
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override {
    for (const DeviceName& device : options.devices) {
      check_gpu(device.index);
      require_memory_pools(device.index);
    }
    return std::make_unique<CudaBackend>(options.devices);
  }

  void check_gpu(std::uint32_t index) override { require_code_for(index); }

  Gpu& open_gpu(std::uint32_t index) override {
    const std::scoped_lock lock(mutex_);
    BlockingCalls calls;
    const std::shared_lock may_block(calls);
    const OnGpu current(index);
    return by_index_.try_emplace(index, index, nullptr).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<int, CudaGpu> by_index_;
};

}  // namespace
}  // namespace teletensor::cuda

TELETENSOR_PLUGIN(teletensor::cuda::KernelsPlugin)
