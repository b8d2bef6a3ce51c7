#include "shared/backends/host/host_backend.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace teletensor::host {
namespace {

kernels::Array array_of(const Layout& layout) {
  // An empty tensor's strides are unchecked, and could overflow a kernel's arithmetic.
  static constexpr std::array<Index, ops::kMaxCoreRank> kZeros{};
  const bool empty = layout.extent_bytes() == 0;
  return {nullptr, layout.dtype(), layout.sizes(),
          empty ? Sizes(kZeros).first(layout.sizes().size()) : layout.strides()};
}

void bind_operand(Frame::Slot& slot, const Operand& operand) {
  if (const auto* const view = std::get_if<View>(&operand)) {
    if (view->buffer == nullptr) return;
    slot.array.data = static_cast<HostBuffer*>(view->buffer)->data +
                      (view->offset * info(slot.array.dtype).size_bytes);
  } else if (const auto* const real = std::get_if<double>(&operand)) {
    slot.is_real = true;
    slot.real = *real;
  } else {
    slot.whole = std::get<std::int64_t>(operand);
  }
}

}  // namespace

class HostBackend::HostKernel final : public Kernel {
 public:
  HostKernel(HostBackend& backend, const Signature& signature)
      : backend_(backend), call_(ops::check(signature)), shapes_(signature.arguments) {
    for (const Argument& argument : signature.arguments) {
      if (argument.kind != ArgumentKind::kList) add_slot(argument);
      for (const Argument& element : argument.elements) add_slot(element);
    }
    std::ranges::transform(call_.outputs, shapes_.outputs.begin(), array_of);
    const Layout& written = call_.outputs.empty() ? shapes_.tensor(0) : call_.outputs.front();
    if (written.extent_bytes() > 0) routine_ = backend.routine_for(call_, shapes_);
  }

  void run(Call& call) override {
    Frame frame = shapes_;
    frame.seed = call.seed;
    for (std::size_t i = 0; i < operand_slots_.size(); ++i) {
      bind_operand(frame.slots[operand_slots_[i]], call.operands[i]);
    }
    for (std::size_t i = 0; i < call_.outputs.size(); ++i) {
      const std::uint64_t size_bytes = call_.outputs[i].extent_bytes();
      auto& buffer =
          call.outputs.emplace_back(size_bytes > 0 ? backend_.allocate({}, size_bytes) : nullptr);
      if (buffer) frame.outputs[i].data = backend_.host_address(*buffer);
    }
    if (routine_) routine_(frame);
  }

 private:
  void add_slot(const Argument& argument) {
    if (takes_operand(argument)) operand_slots_.push_back(shapes_.slots.size());
    shapes_.slots.push_back({argument.tensor ? array_of(*argument.tensor) : kernels::Array()});
  }

  HostBackend& backend_;
  ops::CheckedCall call_;
  Frame shapes_;
  std::vector<std::size_t> operand_slots_;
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
