#include "shared/backends/wgpu/backend.h"

#include <set>

#include "shared/backends/wgpu/plan.h"

namespace teletensor::wgpu {
namespace {

struct Fences final : Fence {
  bool passed() override {
    std::erase_if(each, std::mem_fn(&Fence::passed));
    return each.empty();
  }

  std::vector<std::unique_ptr<Fence>> each;
};

std::unique_ptr<Fence> fence_on(const std::set<Context*>& contexts) {
  auto fences = std::make_unique<Fences>();
  for (Context* const context : contexts) fences->each.push_back(context->fence());
  return fences;
}

class WgpuBackend final : public Backend {
 public:
  explicit WgpuBackend(std::vector<DeviceName> devices)
      : names_(std::move(devices)), opened_(names_.size()) {}

  std::vector<DeviceName> devices() const override { return names_; }

  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override {
    return use(device).allocate(size_bytes);
  }

  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override {
    auto& memory = static_cast<Memory&>(buffer);
    memory.context.write(memory, offset_bytes, from);
  }

  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override {
    auto& memory = static_cast<Memory&>(buffer);
    memory.context.read(memory, offset_bytes, into);
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    return std::make_unique<Plan>(use(signature.device), signature);
  }

  void synchronize() override {
    for (Context* const context : open()) context->synchronize();
  }

  void warm_up(DeviceId device) override { use(device); }

  std::optional<MemoryUse> memory_use(DeviceId device) override {
    const Context* const context = opened_.at(std::size_t(device));
    return context != nullptr ? context->memory_use() : MemoryUse();
  }

  void reset_peak_memory(DeviceId device) override {
    if (Context* const context = opened_.at(std::size_t(device))) context->reset_peak_memory();
  }

  void limit_memory(DeviceId device, std::uint64_t size_bytes) override {
    use(device).limit_memory(size_bytes);
  }

  void release_cached_memory() override {
    for (Context* const context : open()) context->release_cached_memory();
  }

  std::unique_ptr<Fence> fence(std::span<const Region> regions) override {
    std::set<Context*> contexts;
    for (const Region& region : regions) {
      if (region.size_bytes > 0) contexts.insert(&static_cast<Memory*>(region.buffer)->context);
    }
    return fence_on(contexts);
  }

  std::unique_ptr<Fence> fence_all() override { return fence_on(open()); }

 private:
  Context& use(DeviceId device) {
    std::atomic<Context*>& opened = opened_.at(std::size_t(device));
    if (opened == nullptr) opened = &Context::open(names_[std::size_t(device)].index);
    return *opened;
  }

  std::set<Context*> open() const {
    std::set<Context*> contexts(opened_.begin(), opened_.end());
    contexts.erase(nullptr);
    return contexts;
  }

  std::vector<DeviceName> names_;
  std::vector<std::atomic<Context*>> opened_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::vector<DeviceName> devices) {
  return std::make_unique<WgpuBackend>(std::move(devices));
}

}  // namespace teletensor::wgpu
