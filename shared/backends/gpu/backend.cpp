#include "shared/backends/gpu/backend.h"

#include "shared/backends/frame_plan.h"
#include "shared/backends/gpu/routines.h"

namespace teletensor::gpu {
namespace {

struct NativeBuffer final : Buffer {
  NativeBuffer(NativeGpu& on, Pool::Memory own) : gpu(on), memory(std::move(own)) {}
  NativeBuffer(NativeGpu& on, std::uint64_t size_bytes)
      : NativeBuffer(on, on.allocate(size_bytes)) {}

  NativeGpu& gpu;
  Pool::Memory memory;
};

GpuAddress locate(Buffer& buffer) {
  const auto& own = static_cast<NativeBuffer&>(buffer);
  return {&own.gpu, own.memory.get()};
}

Routine find_routine(const ops::CheckedCall& call, const Signature& signature) {
  const auto is_empty = [](const Argument& argument) {
    return argument.tensor && argument.tensor->extent_bytes() == 0;
  };
  if (std::ranges::any_of(signature.arguments, is_empty)) return {};
  for (const auto find : {vendor_routine, elementwise_routine, copying_routine, reduction_routine,
                          row_routine, sorting_routine, resampling_routine, matmul_routine,
                          packed_routine, attention_routine, fft_routine}) {
    if (Routine routine = find(call)) return routine;
  }
  return {};
}

class NativeKernel final : public Kernel {
 public:
  NativeKernel(NativeGpu& gpu, const Signature& signature)
      : gpu_(gpu),
        is_seeded_(signature.seeded),
        plan_(signature),
        routine_(find_routine(plan_.call(), signature)) {}

  ~NativeKernel() override {
    const std::shared_lock<Gpu> may_block(gpu_);
    const OnGpu current(gpu_.index(), std::nothrow);
    routine_ = nullptr;  // With its libraries' plans.
  }

  void run(Call& call) override {
    require_own_target(call);
    Run run(gpu_);
    const Frame frame = plan_.bind(
        call,
        [this](std::uint64_t size_bytes) {
          return std::make_unique<NativeBuffer>(gpu_, size_bytes);
        },
        [&](Buffer& buffer, std::uint64_t offset_bytes, std::uint64_t size_bytes) {
          const auto& own = static_cast<NativeBuffer&>(buffer);
          char* const data = own.memory.get() + offset_bytes;
          return &own.gpu == &gpu_ ? data : run.fetch(own.gpu, data, size_bytes);
        });
    if (plan_.has_work() && (!routine_ || !routine_(frame, run)))
      run_shared_kernel(plan_.call(), frame, run);
    call.can_be_recorded = !is_seeded_ && run.suits_graphs();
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

class NativeRecorder final : public GpuRecorder {
 public:
  explicit NativeRecorder(NativeGpu& gpu)
      : GpuRecorder(gpu, locate), gpu_(gpu), arena_(gpu.pool()) {}

  std::unique_ptr<Buffer> alias(Buffer& buffer) override {
    return std::make_unique<NativeBuffer>(gpu_, Pool::Memory(locate(buffer).data, {}));
  }

 private:
  void use_own_memory(bool uses) override { gpu_.set_arena(uses ? &arena_ : nullptr); }

  NativeGpu& gpu_;
  Arena arena_;
};

class NativeBackend final : public GpuBackend {
 public:
  explicit NativeBackend(std::vector<DeviceName> devices)
      : GpuBackend(
            std::move(devices), [](std::uint32_t index) -> Gpu* { return &NativeGpu::open(index); },
            locate) {}

  // A pool doesn't tell which memory is new to it, so all is cleared. An op writes all of its
  // outputs.
  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override {
    auto& gpu = static_cast<NativeGpu&>(use(device));
    const std::shared_lock<Gpu> may_block(gpu);
    const OnGpu current(gpu.index());
    auto buffer = std::make_unique<NativeBuffer>(gpu, size_bytes);
    gpu.clear(buffer->memory.get(), size_bytes);
    return buffer;
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    return std::make_unique<NativeKernel>(static_cast<NativeGpu&>(use(signature.device)),
                                          signature);
  }

  std::unique_ptr<Recorder> recorder(DeviceId device) override {
    return std::make_unique<NativeRecorder>(static_cast<NativeGpu&>(use(device)));
  }

  void try_libraries(DeviceId device) override {
    auto& gpu = static_cast<NativeGpu&>(use(device));
    const OnGpu current(gpu.index());
    const auto lock = gpu.lock_libraries();
    gpu.libraries().start();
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

}  // namespace

std::unique_ptr<Backend> KernelsPlugin::make_backend(const BackendOptions& options) {
  for (const DeviceName& device : options.devices) check_gpu(device.index);
  return std::make_unique<NativeBackend>(options.devices);
}

Gpu& KernelsPlugin::open_gpu(std::uint32_t index) {
  const std::scoped_lock lock(mutex_);
  BlockingCalls calls;
  const std::shared_lock may_block(calls);
  const OnGpu current(index);
  return by_index_.try_emplace(index, index, nullptr).first->second;
}

}  // namespace teletensor::gpu
