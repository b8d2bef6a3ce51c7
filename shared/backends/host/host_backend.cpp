#include "shared/backends/host/host_backend.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "shared/backends/frame_plan.h"

namespace teletensor::host {

class HostBackend::HostKernel final : public Kernel {
 public:
  HostKernel(HostBackend& backend, const Signature& signature)
      : backend_(backend), plan_(signature) {
    if (plan_.has_work()) routine_ = backend.routine_for(plan_.call(), plan_.shapes());
  }

  void run(Call& call) override {
    const Frame frame = plan_.bind(
        call, [this](std::uint64_t size_bytes) { return backend_.allocate({}, size_bytes); },
        [](Buffer& buffer, std::uint64_t offset_bytes, std::uint64_t /*size_bytes*/) {
          return static_cast<HostBuffer&>(buffer).data + offset_bytes;
        });
    if (routine_) routine_(frame);
  }

 private:
  HostBackend& backend_;
  FramePlan plan_;
  Routine routine_;  // Empty if there is nothing to write.
};

void* allocate_aligned(std::uint64_t size_bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, 64, size_bytes) == 0) return data;
  throw Error(ErrorKind::kOutOfMemory, "out of memory: asked for ", format_bytes(size_bytes),
              "; free tensors or use smaller ones");
}

std::vector<DeviceName> HostBackend::devices() const {
  std::vector<DeviceName> names(devices_, {"cpu"});
  for (std::uint32_t i = 0; i < names.size(); ++i) names[i].index = i;
  return names;
}

std::unique_ptr<Buffer> HostBackend::allocate(DeviceId /*device*/, std::uint64_t size_bytes) {
  void* const data = allocate_aligned(size_bytes);
  return borrow(data, size_bytes, {data, std::free});
}

std::unique_ptr<Buffer> HostBackend::borrow(void* data, std::uint64_t /*size_bytes*/,
                                            const std::shared_ptr<void>& owner) {
  return std::make_unique<HostBuffer>(data, owner);
}

void HostBackend::write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) {
  std::memcpy(host_address(buffer) + offset_bytes, from.data(), from.size());
}

void HostBackend::read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) {
  std::memcpy(into.data(), host_address(buffer) + offset_bytes, into.size());
}

std::unique_ptr<Kernel> HostBackend::prepare(const Signature& signature) {
  return std::make_unique<HostKernel>(*this, signature);
}

Routine HostBackend::routine_for(const ops::CheckedCall& call, const Frame& /*shapes*/) {
  return [&call](const Frame& frame) {
    run_shared_kernel(call, frame, [](Index count, Index, RangeTask task) { task(0, count); });
  };
}

}  // namespace teletensor::host
