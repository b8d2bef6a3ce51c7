// The LibTorch backend on the CPU, and its plugin.

#include "shared/backends/backend.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>

#include <cstdlib>
#include <cstring>

#include "shared/backends/libtorch/compiled_graphs.h"
#include "shared/backends/libtorch/gpu_backend.h"
#include "shared/backends/libtorch/gpu_libraries.h"
#include "shared/backends/libtorch/kernel.h"
#include "shared/backends/libtorch/op_libraries.h"
#include "shared/backends/libtorch/seed.h"
#include "shared/backends/libtorch/types.h"
#include "shared/backends/plugin.h"
#include "shared/base/huge_pages.h"

namespace teletensor::libtorch {
namespace {

class TorchBackend final : public Backend {
 public:
  explicit TorchBackend(std::vector<DeviceName> devices) : names_(std::move(devices)) {}

  std::vector<DeviceName> devices() const override { return names_; }

  std::unique_ptr<Buffer> allocate(DeviceId /*device*/, std::uint64_t size_bytes) override {
    auto buffer = translating_errors([&] { return allocate_buffer(at::kCPU, size_bytes); });
    prefer_huge_pages(host_address(*buffer), size_bytes);
    return buffer;
  }

  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override {
    std::memcpy(host_address(buffer) + offset_bytes, from.data(), from.size());
  }

  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override {
    std::memcpy(into.data(), host_address(buffer) + offset_bytes, into.size());
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    return prepare_kernel(signature, at::kCPU, nullptr);
  }

  void synchronize() override {}

  std::string describe_state() override { return describe_compiled_graphs(); }
  void restore_state(std::string_view state) override { restore_compiled_graphs(state); }

  char* host_address(Buffer& buffer) override {
    return static_cast<char*>(static_cast<TorchBuffer&>(buffer).storage.mutable_data());
  }

  std::unique_ptr<Buffer> borrow(void* data, std::uint64_t size_bytes,
                                 const std::shared_ptr<void>& owner) override {
    const auto keep = [owner](void*) {};
    return std::make_unique<TorchBuffer>(
        at::from_blob(data, {static_cast<std::int64_t>(size_bytes)}, keep, at::kByte).storage());
  }

 private:
  std::vector<DeviceName> names_;
};

class TorchPlugin final : public Plugin {
 public:
  std::unique_ptr<Backend> make_backend(const BackendOptions& options) override {
    return translating_errors([&]() -> std::unique_ptr<Backend> {
      if (options.threads > 0) at::set_num_threads(static_cast<int>(options.threads));
      if (options.devices.empty())
        return std::make_unique<TorchBackend>(std::vector<DeviceName>{{"cpu"}});
      if (options.devices.front().kind == "cpu")
        return std::make_unique<TorchBackend>(options.devices);
      std::unique_ptr<Backend> backend = make_gpu_backend(options.devices);
      // The core ops are exact on every backend, and ATen's default for convolution is not.
      at::globalContext().setAllowTF32CuDNN(false);
      return backend;
    });
  }

  bool has_kernels_for(const std::string& kind) override {
    return kind == "cpu" || (kind == kGpuKind && TELETENSOR_TORCH_GPUS != 0);
  }

  std::optional<SandboxNeeds> prepare_worker(const std::filesystem::path& kernel_folder) override {
    if (!kernel_folder.empty()) setenv("PYTORCH_KERNEL_CACHE_PATH", kernel_folder.c_str(), 1);
    return SandboxNeeds{};
  }

  // MKL opens its libraries for this CPU at the first product and the first vector function.
  void load_late_libraries() override {
    const at::Tensor ones = at::ones({64, 64});
    ones.mm(ones).erf();
  }

  std::vector<std::filesystem::path> find_op_libraries(const OpLibraries& wanted) override {
    return libtorch::find_op_libraries(wanted);
  }
  void load_op_libraries() override { libtorch::load_op_libraries(); }

  void use_compiler(GraphCompiler& compiler) override { compile_graphs_with(compiler); }

  // A CPU server needs none of these libraries, so there a fault is only a warning.
  void run_checks(const std::string& kind, const ReportFinding& report) override {
    check_op_libraries(report);
    if (TELETENSOR_TORCH_GPUS == 0) return;
    const std::string subject = "PyTorch's GPU libraries";
    try {
      report(Finding::kOk, subject, "a worker loads " + translating_errors(load_gpu_libraries));
    } catch (const std::exception& error) {
      report(kind == "cpu" ? Finding::kWarning : Finding::kFailed, subject,
             printable(error.what()));
    }
  }
};

}  // namespace

void seed_device(c10::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  generator.set_current_seed(seed);
  if (!device.is_cpu()) return;
  // The CPU's generator uses only the low 32 bits of a seed, so a long run would repeat its dropout
  // masks. This stirs the high ones through its state.
  auto* const cpu = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu->engine();
  at::mt19937_data_pod data = engine.data();
  data.state_[1] ^= static_cast<std::uint32_t>(seed >> 32);
  for (std::size_t i = 2; i < data.state_.size(); ++i) {
    const std::uint32_t previous = data.state_[i - 1];
    data.state_[i] ^= (1664525U * (previous ^ (previous >> 30))) + static_cast<std::uint32_t>(i);
  }
  engine.set_data(data);
  cpu->set_engine(engine);
}

std::uint64_t last_seed(c10::Device device) {
  return at::globalContext().defaultGenerator(device).current_seed();
}

}  // namespace teletensor::libtorch

TELETENSOR_PLUGIN(teletensor::libtorch::TorchPlugin)
