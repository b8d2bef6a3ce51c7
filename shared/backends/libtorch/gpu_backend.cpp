#include "shared/backends/libtorch/gpu_backend.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#if TELETENSOR_TORCH_GPUS && defined(USE_ROCM)
#include <c10/hip/HIPCachingAllocator.h>
#include <c10/hip/HIPException.h>
#include <c10/hip/HIPStream.h>
#elif TELETENSOR_TORCH_GPUS
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "shared/backends/gpu_backend.h"
#include "shared/backends/libtorch/compiled_graphs.h"
#include "shared/backends/libtorch/gpu_libraries.h"
#include "shared/backends/libtorch/kernel.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::libtorch {
namespace {

#if TELETENSOR_TORCH_GPUS && defined(USE_ROCM)
using VendorStream = hipStream_t;
constexpr auto kCaptureInvalidated = hipErrorStreamCaptureInvalidated;
#elif TELETENSOR_TORCH_GPUS
using VendorStream = cudaStream_t;
constexpr auto kCaptureInvalidated = cudaErrorStreamCaptureInvalidated;
#endif

c10::Device cuda_device(std::uint32_t index) { return {at::kCUDA, c10::DeviceIndex(index)}; }

Gpu* open_gpu(std::uint32_t index) { return &gpu_plugin().open_gpu(index); }

GpuAddress locate(Buffer& buffer) {
  const c10::Storage& storage = static_cast<TorchBuffer&>(buffer).storage;
  return {open_gpu(storage.device().index()), static_cast<char*>(storage.mutable_data())};
}

// The caching allocator reuses memory only within this process, so each segment is cleared once.
void clear_new_segments() {
#if TELETENSOR_TORCH_GPUS
  using c10::cuda::CUDACachingAllocator::TraceEntry;
  // The runtime's own pools, which PYTORCH_CUDA_ALLOC_CONF can choose, tell of no segments.
  if (c10::cuda::CUDACachingAllocator::name() != "native") {
    throw Error(
        ErrorKind::kUnsupported,
        "new memory can be cleared only with PyTorch's native allocator; take `backend:` out "
        "of PYTORCH_CUDA_ALLOC_CONF");
  }
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const TraceEntry& entry) {
    if (entry.action_ != TraceEntry::SEGMENT_ALLOC && entry.action_ != TraceEntry::SEGMENT_MAP)
      return;
    Gpu& gpu = *open_gpu(entry.device_);
    gpu.clear(reinterpret_cast<char*>(entry.addr_), entry.size_);  // NOLINT(*-int-to-ptr)
    // The segment may be for a stream that does not wait for the default one.
    if (entry.stream_ != nullptr) gpu.synchronize();
  });
#endif
}

// A program that uses LibTorch itself may have given this thread another stream than these two.
c10::Stream stream_for_ops([[maybe_unused]] const Gpu& gpu, c10::Device device) {
#if TELETENSOR_TORCH_GPUS
  if (void* const recorded = gpu.recording_stream())
    return c10::cuda::getStreamFromExternal(static_cast<VendorStream>(recorded), device.index());
#endif
  return c10::Stream(c10::Stream::DEFAULT, device);
}

// ATen reports a ruined context as it does any other error, so the GPU is asked.
template <class Action>
auto on_gpu(Gpu& gpu, c10::Device device, const Action& action) {
  try {
    return translating_errors([&] {
      const std::shared_lock may_block(gpu);
      const c10::StreamGuard stream(stream_for_ops(gpu, device));
      return action();
    });
  } catch (const std::exception&) {
    gpu.require_healthy();
    throw;
  }
}

class GpuKernel final : public Kernel {
 public:
  GpuKernel(Gpu& gpu, c10::Device device, const Signature& signature)
      : gpu_(gpu), device_(device), kernel_(prepare_kernel(signature, device, &gpu)) {}

  void run(Call& call) override {
    on_gpu(gpu_, device_, [&] { kernel_->run(call); });
  }

 private:
  Gpu& gpu_;
  c10::Device device_;
  std::unique_ptr<Kernel> kernel_;
};

#if TELETENSOR_TORCH_GPUS
// Its memory is a private pool of the caching allocator, as that of PyTorch's own graphs is.
class TorchRecorder final : public GpuRecorder {
 public:
  TorchRecorder(Gpu& gpu, c10::DeviceIndex index)
      : GpuRecorder(gpu, locate), gpu_(gpu), index_(index) {}

  ~TorchRecorder() override {
    for (; pool_uses_ > 0; --pool_uses_) allocator().releasePool(index_, pool_);
  }

  std::unique_ptr<Recording> end() override {
    try {
      return GpuRecorder::end();
    } catch (const Error&) {
      forget_last_error();
      throw;
    }
  }

  std::unique_ptr<Buffer> alias(Buffer& buffer) override {
    const c10::Storage& storage = static_cast<TorchBuffer&>(buffer).storage;
    return std::make_unique<TorchBuffer>(
        c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                     c10::DataPtr(storage.mutable_data(), storage.device())));
  }

 private:
  static c10::cuda::CUDACachingAllocator::CUDAAllocator& allocator() {
    return *c10::cuda::CUDACachingAllocator::get();
  }

  // A library may have left the capture's error in PyTorch's runtime, where the next kernel
  // would take it for its own. Reporting any error clears that.
  static void forget_last_error() {
    try {
      C10_CUDA_CHECK(kCaptureInvalidated);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  // PyTorch numbers its own pools from 1.
  static c10::MempoolId_t new_pool() {
    static std::atomic<c10::CaptureId_t> last = c10::CaptureId_t{1} << 40;
    return {0, ++last};
  }

  // Only some versions of the allocator have to be told of a capture.
  void mark_capture(auto& told, bool has_begun) const {
    if constexpr (requires { told.markCaptureBegin(index_); })
      has_begun ? told.markCaptureBegin(index_) : told.markCaptureEnd(index_);
  }

  void use_own_memory(bool uses) override {
    translating_errors([&] {
      if (uses) {
        allocator().beginAllocateToPool(index_, pool_, [&gpu = gpu_](VendorStream stream) {
          return stream != nullptr && stream == gpu.recording_stream();
        });
        ++pool_uses_;
      } else {
        allocator().endAllocateToPool(index_, pool_);
      }
      mark_capture(allocator(), uses);
    });
  }

  Gpu& gpu_;
  c10::DeviceIndex index_;
  c10::MempoolId_t pool_ = new_pool();
  std::size_t pool_uses_ = 0;
};
#endif

class TorchGpuBackend final : public GpuBackend {
 public:
  explicit TorchGpuBackend(std::vector<DeviceName> devices)
      : GpuBackend(std::move(devices), start_and_open, locate) {}

  std::unique_ptr<Buffer> allocate(DeviceId id, std::uint64_t size_bytes) override {
    const c10::Device device = cuda_device(index_of(id));
    return on_gpu(use(id), device, [&] { return allocate_buffer(device, size_bytes); });
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    return std::make_unique<GpuKernel>(use(signature.device),
                                       cuda_device(index_of(signature.device)), signature);
  }

  std::string describe_state() override { return describe_compiled_graphs(); }
  void restore_state(std::string_view state) override { restore_compiled_graphs(state); }

#if TELETENSOR_TORCH_GPUS
  std::unique_ptr<Recorder> recorder(DeviceId id) override {
    return std::make_unique<TorchRecorder>(use(id), c10::DeviceIndex(index_of(id)));
  }
#endif

  void try_libraries(DeviceId id) override {
    const c10::Device device = cuda_device(index_of(id));
    on_gpu(use(id), device, [&] { try_gpu_libraries(device); });
  }

 private:
  static Gpu* start_and_open(std::uint32_t index) {
    static std::once_flag started;
    std::call_once(started, [] {
      translating_errors([] {
        at::globalContext().lazyInitDevice(at::kCUDA);
        clear_new_segments();
      });
    });
    return open_gpu(index);
  }

  MemoryUse measure_memory(Gpu& /*gpu*/, std::uint32_t index) override {
    const auto stats =
        translating_errors([&] { return allocator().getDeviceStats(c10::DeviceIndex(index)); });
    // The first of each is for all of the allocator's pools together.
    return {std::uint64_t(stats.allocated_bytes.front().current),
            std::uint64_t(stats.reserved_bytes.front().current),
            std::uint64_t(stats.reserved_bytes.front().peak)};
  }

  void reset_peak(Gpu& /*gpu*/, std::uint32_t index) override {
    translating_errors([&] { allocator().resetPeakStats(c10::DeviceIndex(index)); });
  }

  void cap_memory([[maybe_unused]] Gpu& gpu, [[maybe_unused]] std::uint32_t index,
                  [[maybe_unused]] std::uint64_t size_bytes) override {
#if TELETENSOR_TORCH_GPUS
    const double share = std::min(
        1.0, double(size_bytes) / double(gpu_plugin().describe_device(index).memory_bytes));
    on_gpu(gpu, cuda_device(index), [&] {
      c10::cuda::CUDACachingAllocator::setMemoryFraction(share, c10::DeviceIndex(index));
    });
#endif
  }

  void trim_memory(Gpu& gpu, std::uint32_t index) override {
    on_gpu(gpu, cuda_device(index), [] { allocator().emptyCache(); });
  }

  static c10::DeviceAllocator& allocator() { return *c10::getDeviceAllocator(at::kCUDA); }
};

std::string_view platform_of(std::string_view kind) {
  return kind == "cuda" ? "CUDA" : kind == "rocm" ? "ROCm" : "";
}

}  // namespace

Plugin& gpu_plugin() {
  static Plugin& loaded = load_plugin(kGpuKind);
  return loaded;
}

std::unique_ptr<Backend> make_gpu_backend(std::vector<DeviceName> devices) {
  const std::string& kind = devices.front().kind;
  const std::string_view platform = platform_of(kind);
  if (platform.empty()) {
    throw Error(ErrorKind::kUnsupported, "PyTorch has no kernels for ", kind,
                " devices; serve cpu, cuda or rocm devices for its clients");
  }
  for (const DeviceName& device : devices) load_plugin(kind).check_gpu(device.index);
  if (kind != kGpuKind || TELETENSOR_TORCH_GPUS == 0) {
    const bool is_for_others = !kGpuKind.empty() && kind != kGpuKind;
    throw Error(ErrorKind::kUnsupported, "this teletensor was built against a PyTorch ",
                is_for_others ? concat("for ", platform_of(kGpuKind), ", and so ") : "", "without ",
                platform, "; build it against a ", platform, " build of PyTorch");
  }
  if (at::detail::getCUDAHooks().deviceCount() == 0) {
    throw Error(ErrorKind::kUnsupported,
                "PyTorch finds no GPU, though the driver does: ", gpu_plugin().describe_driver(),
                "; install a build of PyTorch for that or earlier");
  }
  translating_errors(load_runtime_compiler);
  return std::make_unique<TorchGpuBackend>(std::move(devices));
}

}  // namespace teletensor::libtorch
