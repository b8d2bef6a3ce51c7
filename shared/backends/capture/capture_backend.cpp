#include "shared/backends/capture/capture_backend.h"

#include <algorithm>
#include <ranges>

#include "shared/base/error.h"

namespace teletensor::capture {
namespace {

struct SlotBuffer final : Buffer {
  explicit SlotBuffer(Slot number, std::string* bytes = nullptr) : slot(number), constant(bytes) {}

  Slot slot;
  std::string* constant;
};

Place place_of(View view) {
  if (view.buffer == nullptr) return {};
  return {static_cast<SlotBuffer*>(view.buffer)->slot, view.offset};
}

}  // namespace

class CaptureBackend::Recorder final : public Kernel {
 public:
  Recorder(CaptureBackend& backend, const Signature& signature)
      : backend_(backend), signature_(std::make_shared<Signature>(signature)) {}

  void run(Call& call) override {
    Step step{signature_, {}, call.seed};
    for (const Operand& operand : call.operands) {
      if (const auto* const view = std::get_if<View>(&operand)) {
        step.operands.emplace_back(place_of(*view));
      } else if (const auto* const real = std::get_if<double>(&operand)) {
        step.operands.emplace_back(*real);
      } else {
        step.operands.emplace_back(std::get<std::int64_t>(operand));
      }
    }
    const std::scoped_lock lock(backend_.mutex_);
    backend_.steps_.push_back({std::move(step), backend_.next_slot_});
    while (call.outputs.size() < signature_->outputs.size()) {
      call.outputs.push_back(std::make_unique<SlotBuffer>(backend_.next_slot_++));
    }
  }

 private:
  CaptureBackend& backend_;
  std::shared_ptr<const Signature> signature_;
};

std::unique_ptr<Buffer> CaptureBackend::allocate(DeviceId /*device*/, std::uint64_t size_bytes) {
  const auto bytes = std::make_shared<std::string>(size_bytes, '\0');
  const std::scoped_lock lock(mutex_);
  constants_.emplace_back(next_slot_, bytes);
  return std::make_unique<SlotBuffer>(next_slot_++, bytes.get());
}

void CaptureBackend::write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) {
  from.copy(static_cast<SlotBuffer&>(buffer).constant->data() + offset_bytes, from.size());
}

void CaptureBackend::read(Buffer& /*buffer*/, std::uint64_t /*offset_bytes*/,
                          std::span<char> /*into*/) {
  throw Error(ErrorKind::kUnsupported,
              "a Capture device runs nothing, so it has no values to read");
}

std::unique_ptr<Kernel> CaptureBackend::prepare(const Signature& signature) {
  return std::make_unique<Recorder>(*this, signature);
}

std::unique_ptr<Buffer> CaptureBackend::declare_input(const Layout& layout) {
  const std::scoped_lock lock(mutex_);
  inputs_.emplace_back(next_slot_, layout);
  return std::make_unique<SlotBuffer>(next_slot_++);
}

Program CaptureBackend::finish(const std::vector<std::pair<Layout, View>>& outputs) const {
  const std::scoped_lock lock(mutex_);
  Program program;
  std::vector<bool> needed(next_slot_);
  for (const auto& [layout, view] : outputs) {
    const Place& place = program.outputs.emplace_back(Output{layout, place_of(view)}).place;
    if (place.slot) needed[*place.slot] = true;
  }
  // From the last step back: one is needed if it makes or changes what a later one reads.
  std::vector<const Recorded*> kept;
  for (const Recorded& recorded : std::views::reverse(steps_)) {
    const auto made = needed.begin() + recorded.first_output;
    bool matters = std::count(made, made + recorded.step.signature->outputs.size(), true) > 0;
    each_tensor(recorded.step, [&](const Argument& argument, Slot slot) {
      matters |= argument.flags.access != Access::kRead && needed[slot];
    });
    if (!matters) continue;
    each_tensor(recorded.step, [&](const Argument&, Slot slot) { needed[slot] = true; });
    kept.push_back(&recorded);
  }

  std::vector<Slot> renumbered(next_slot_);
  Slot next = 0;
  for (const auto& [slot, layout] : inputs_) {
    renumbered[slot] = next++;
    program.inputs.push_back(layout);
  }
  for (const auto& [slot, bytes] : constants_) {
    if (!needed[slot]) continue;
    renumbered[slot] = next++;
    program.constants.push_back(bytes);
  }
  for (const Recorded* const recorded : std::views::reverse(kept)) {
    Step& step = program.steps.emplace_back(recorded->step);
    each_tensor(step, [&](const Argument&, Slot& slot) { slot = renumbered[slot]; });
    for (std::size_t i = 0; i < step.signature->outputs.size(); ++i)
      renumbered[recorded->first_output + i] = next++;
  }
  for (Output& output : program.outputs) {
    if (output.place.slot) output.place.slot = renumbered[*output.place.slot];
  }
  return program;
}

}  // namespace teletensor::capture
