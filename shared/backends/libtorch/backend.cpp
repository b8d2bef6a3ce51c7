// The LibTorch backend: ATen's ops on the CPU or on CUDA. It uses only ATen's device-neutral
// interfaces, so the same code serves both.

#include "shared/backends/backend.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <cstring>

#include "shared/backends/libtorch/core_kernel.h"
#include "shared/backends/libtorch/seed.h"
#include "shared/backends/libtorch/types.h"
#include "shared/ops/core/op.h"

namespace teletensor::libtorch {
namespace {

constexpr bool kBuiltWithCuda = TELETENSOR_CUDA;

std::vector<DeviceName> choose_devices(std::vector<DeviceName> wanted) {
  const auto count_gpus = [] {
    return kBuiltWithCuda ? static_cast<std::uint32_t>(at::detail::getCUDAHooks().deviceCount())
                          : 0;
  };
  if (wanted.empty()) {
    for (std::uint32_t i = 0; i < count_gpus(); ++i) wanted.push_back({"cuda", i});
    if (wanted.empty()) wanted.push_back({"cpu", 0});
  }
  for (const DeviceName& device : wanted) {
    if (device.kind == "cpu") continue;
    if (!kBuiltWithCuda) {
      throw Error(ErrorKind::kUnsupported,
                  "this teletensor was built without CUDA; build it "
                  "against a CUDA build of PyTorch, or use --devices cpu:1");
    }
    if (device.index >= count_gpus()) {
      throw Error(ErrorKind::kUnsupported, "there is no cuda:", device.index, ": PyTorch finds ",
                  count_gpus(), " GPUs; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    }
  }
  return wanted;
}

const c10::Storage& storage_of(Buffer& buffer) { return static_cast<TorchBuffer&>(buffer).storage; }

at::Tensor device_bytes(const c10::Storage& storage, std::uint64_t offset, std::size_t count) {
  return view_of(storage, Layout(DType::kU8, {static_cast<std::int64_t>(count)}, {1}),
                 static_cast<std::int64_t>(offset));
}

at::Tensor host_bytes(const char* data, std::size_t count) {
  return at::from_blob(const_cast<char*>(data), {static_cast<std::int64_t>(count)}, at::kByte);
}

class TorchBackend final : public Backend {
 public:
  explicit TorchBackend(const BackendOptions& options)
      : names_(choose_devices(options.devices)), used_(names_.size()) {
    if (options.threads > 0) at::set_num_threads(static_cast<int>(options.threads));
  }

  std::vector<DeviceName> devices() const override { return names_; }

  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override {
    return translating_errors([&] {
      const auto options = at::device(use(device)).dtype(at::kByte);
      return std::make_unique<TorchBuffer>(
          at::empty({static_cast<std::int64_t>(size_bytes)}, options).storage());
    });
  }

  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override {
    const c10::Storage& storage = storage_of(buffer);
    if (storage.device().is_cpu()) {
      std::memcpy(static_cast<char*>(storage.mutable_data()) + offset_bytes, from.data(),
                  from.size());
      return;
    }
    translating_errors([&] {
      device_bytes(storage, offset_bytes, from.size()).copy_(host_bytes(from.data(), from.size()));
    });
  }

  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override {
    const c10::Storage& storage = storage_of(buffer);
    if (storage.device().is_cpu()) {
      std::memcpy(into.data(), static_cast<const char*>(storage.data()) + offset_bytes,
                  into.size());
      return;
    }
    translating_errors([&] {
      host_bytes(into.data(), into.size()).copy_(device_bytes(storage, offset_bytes, into.size()));
    });
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    const c10::Device device = use(signature.device);
    return signature.op.starts_with(ops::kPrefix) ? prepare_core_kernel(signature, device)
                                                  : prepare_kernel(signature, device);
  }

  void synchronize() override {
    translating_errors([&] {
      for (std::size_t i = 0; i < names_.size(); ++i) {
        // Waiting on a GPU that the session has not used would create a context there.
        if (!used_[i] || names_[i].kind == "cpu") continue;
        c10::impl::VirtualGuardImpl(at::kCUDA).synchronizeDevice(use(DeviceId(i)).index());
      }
    });
  }

  char* host_address(Buffer& buffer) override {
    const c10::Storage& storage = storage_of(buffer);
    return storage.device().is_cpu() ? static_cast<char*>(storage.mutable_data()) : nullptr;
  }

  std::unique_ptr<Buffer> borrow(void* data, std::uint64_t size_bytes,
                                 const std::shared_ptr<void>& owner) override {
    if (names_.front().kind != "cpu") return nullptr;
    const auto keep = [owner](void*) {};
    return std::make_unique<TorchBuffer>(
        at::from_blob(data, {static_cast<std::int64_t>(size_bytes)}, keep, at::kByte).storage());
  }

 private:
  c10::Device use(DeviceId id) {
    at::internal::lazy_init_num_threads();
    const DeviceName& name = names_.at(std::size_t(id));
    used_[std::size_t(id)] = true;
    if (name.kind == "cpu") return at::kCPU;
    return {at::kCUDA, static_cast<c10::DeviceIndex>(name.index)};
  }

  std::vector<DeviceName> names_;
  std::vector<std::atomic<bool>> used_;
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

extern "C" [[gnu::visibility("default")]] teletensor::Backend* teletensor_make_backend(
    const teletensor::BackendOptions& options) {
  using namespace teletensor::libtorch;
  return translating_errors([&] { return new TorchBackend(options); });
}
