#include "shared/backends/gpu_backend.h"

#include <map>

namespace teletensor {
namespace {

struct Fences final : Fence {
  bool passed() override {
    std::erase_if(by_gpu, [](const auto& entry) { return entry.second->passed(); });
    return by_gpu.empty();
  }

  std::map<Gpu*, std::unique_ptr<Fence>> by_gpu;
};

}  // namespace

void GpuRecorder::begin() {
  use_own_memory(true);
  try {
    gpu_.begin_recording();
  } catch (...) {
    use_own_memory(false);
    throw;
  }
}

std::unique_ptr<Recording> GpuRecorder::end() {
  use_own_memory(false);
  return gpu_.end_recording();
}

void GpuRecorder::copy(Buffer& to, Buffer& from, std::uint64_t offset_bytes,
                       std::uint64_t size_bytes) {
  gpu_.copy(locate_(to).data + offset_bytes, locate_(from).data + offset_bytes, size_bytes);
}

GpuBackend::GpuBackend(std::vector<DeviceName> devices, OpenGpu* open, Locate locate)
    : names_(std::move(devices)),
      open_(open),
      locate_(locate),
      cap_bytes_(names_.size()),
      opened_(names_.size()) {}

Gpu& GpuBackend::use(DeviceId device) {
  std::atomic<Gpu*>& opened = opened_.at(std::size_t(device));
  if (Gpu* const gpu = opened) return *gpu;
  const std::scoped_lock lock(opening_);
  Gpu& gpu = *open_(index_of(device));
  if (const auto& cap = cap_bytes_[std::size_t(device)]) cap_memory(gpu, index_of(device), *cap);
  opened = &gpu;
  return gpu;
}

std::optional<MemoryUse> GpuBackend::memory_use(DeviceId device) {
  Gpu* const gpu = opened_.at(std::size_t(device));
  return gpu != nullptr ? measure_memory(*gpu, index_of(device)) : MemoryUse();
}

void GpuBackend::reset_peak_memory(DeviceId device) {
  if (Gpu* const gpu = opened_.at(std::size_t(device))) reset_peak(*gpu, index_of(device));
}

void GpuBackend::limit_memory(DeviceId device, std::uint64_t size_bytes) {
  const std::scoped_lock lock(opening_);
  cap_bytes_.at(std::size_t(device)) = size_bytes;
  if (Gpu* const gpu = opened_[std::size_t(device)]) cap_memory(*gpu, index_of(device), size_bytes);
}

void GpuBackend::release_cached_memory() {
  for (std::size_t i = 0; i < opened_.size(); ++i) {
    if (Gpu* const gpu = opened_[i]) trim_memory(*gpu, names_[i].index);
  }
}

void GpuBackend::write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) {
  const auto [gpu, data] = locate_(buffer);
  gpu->write(data + offset_bytes, from);
}

void GpuBackend::read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) {
  const auto [gpu, data] = locate_(buffer);
  gpu->read(data + offset_bytes, into);
}

void GpuBackend::write_unordered(Buffer& buffer, std::uint64_t offset_bytes,
                                 std::string_view from) {
  const auto [gpu, data] = locate_(buffer);
  gpu->write_unordered(data + offset_bytes, from);
}

void GpuBackend::read_unordered(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) {
  const auto [gpu, data] = locate_(buffer);
  gpu->read_unordered(data + offset_bytes, into);
}

void GpuBackend::synchronize() {
  for (Gpu* const gpu : opened_) {
    if (gpu != nullptr) gpu->synchronize();
  }
}

std::unique_ptr<Fence> GpuBackend::fence(std::span<const Region> regions) {
  auto fences = std::make_unique<Fences>();
  for (const Region& region : regions) {
    if (region.size_bytes == 0) continue;
    Gpu* const gpu = locate_(*region.buffer).gpu;
    if (!fences->by_gpu.contains(gpu)) fences->by_gpu.emplace(gpu, gpu->fence());
  }
  if (fences->by_gpu.empty()) return nullptr;
  return fences;
}

std::unique_ptr<Fence> GpuBackend::fence_all() {
  auto fences = std::make_unique<Fences>();
  for (Gpu* const gpu : opened_) {
    if (gpu != nullptr) fences->by_gpu.emplace(gpu, gpu->fence());
  }
  return fences;
}

std::unique_ptr<NodeCollective> GpuBackend::node_collective(DeviceId device, std::size_t index,
                                                            std::size_t count) {
  return use(device).node_collective(index, count, locate_);
}

}  // namespace teletensor
