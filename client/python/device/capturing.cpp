#include "client/python/device/capturing.h"

#include <ATen/ops/empty_like.h>

#include "client/python/device/forward.h"
#include "client/python/device/generator.h"
#include "client/python/device/pinned.h"
#include "client/python/device/profiling.h"
#include "client/python/device/python.h"
#include "shared/backends/libtorch/types.h"
#include "shared/base/split_mix.h"

namespace teletensor::device {
namespace {

thread_local Capturing* own = nullptr;

Error freed_upload(const std::string& place) {
  return Error(ErrorKind::kRuntime,
               "this graph can't run, since the pinned tensor that it uploads at ", place,
               " has been freed; keep that tensor, and give it new values with copy_");
}

}  // namespace

// A forked child must not touch its parent's session.
Captured::~Captured() {
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new)
  if (in_forked_child()) std::ignore = new std::shared_ptr(std::move(program_));
}

void Captured::replay(std::uint64_t times, std::span<const StorageId> inputs,
                      std::span<StorageId> outputs) const {
  if (!program_ || times == 0) return;
  client::Stream& stream = device_->stream();
  for (const auto& [pinned, layout, offset, staged, place] : uploads_) {
    c10::intrusive_ptr<c10::StorageImpl> alive = pinned.lock();
    if (!alive) throw freed_upload(place);
    staged.copy_(libtorch::view_of(c10::Storage(std::move(alive)), layout, offset));
  }
  std::vector<std::uint64_t> states;
  states.reserve(drawings_.size());
  for (const auto& [generator, draws] : drawings_) states.push_back(skip(generator, draws * times));
  {
    const Launch launch(*device_, "teletensor::replay");
    stream.replay(*program_, times, inputs, outputs, states);
  }
  if (outputs.empty()) finish_call(*device_);
}

Capturing::Capturing() : capture_(locate_in_python) {}

Capturing& Capturing::begin() {
  auto* const begun = new Capturing;
  return *(own = begun);
}

Capturing* Capturing::current() { return own; }

// A generator moves on during the capture, so that a program can save and restore its state there,
// as activation checkpointing does.
std::uint64_t Capturing::next_seed(const at::Generator& generator) {
  std::vector<Captured::Drawing>& drawings = captured_->drawings_;
  const std::size_t index =
      std::ranges::find(drawings, generator, &Captured::Drawing::generator) - drawings.begin();
  skip(generator, 0);  // It refuses another device's.
  if (index == drawings.size()) {
    drawings.push_back({generator});
    starts_.push_back({generator.current_seed(), generator.get_offset()});
  }
  const Start& start = starts_[index];
  if (generator.current_seed() != start.seed || generator.get_offset() < start.draws)
    client::Capture::refuse("a change of seed", "set the seed before a replay");
  skip(generator, 1);
  capture_.draw_from(index);
  return (generator.get_offset() - start.draws) * kSplitMixIncrement;
}

void Capturing::rewind_generators() {
  for (std::size_t i = 0; i < starts_.size(); ++i) {
    auto& [generator, draws] = captured_->drawings_[i];
    const bool is_ahead =
        generator.current_seed() == starts_[i].seed && generator.get_offset() >= starts_[i].draws;
    if (is_ahead) {
      draws = generator.get_offset() - starts_[i].draws;
      generator.set_offset(starts_[i].draws);
    }
    capture_.strides.push_back(draws * kSplitMixIncrement);
  }
}

void Capturing::upload(const at::Tensor& to, const at::Tensor& from) {
  if (!from.is_cpu() || !is_pinned(from.storage().data()) || from.is_conj() || from.is_neg()) {
    client::Capture::refuse("an upload from memory that is not pinned",
                            "make the tensor on the device before the capture, and give it new "
                            "values with copy_ before a replay");
  }
  const at::Tensor staged = at::empty_like(from, from.options().device(to.device()));
  captured_->uploads_.push_back(
      {from.storage().getWeakStorageImpl(),
       {libtorch::from_aten(from.scalar_type()), from.sizes().vec(), from.strides().vec()},
       from.storage_offset(),
       staged,
       locate_in_python()});
  to.copy_(staged);
}

std::unique_ptr<Captured> Capturing::end() {
  const std::unique_ptr<Capturing> self(std::exchange(own, nullptr));
  self->rewind_generators();
  Captured& captured = *self->captured_;
  for (const std::shared_ptr<Device>& device : self->devices_) {
    if (&device->connection->stream() == self->capture_.stream()) captured.device_ = device;
  }
  captured.program_ = self->capture_.end();
  if (const auto& refusal = self->capture_.refusal()) throw Error(ErrorKind::kRuntime, *refusal);
  if (!captured.program_) return std::move(self->captured_);
  if (!captured.device_) throw Error(ErrorKind::kRuntime, "connect to a server before a capture");
  if (const std::optional<Error> fault = captured.device_->stream().fault_of(*captured.program_))
    throw Error(*fault);
  for (const Captured::Upload& upload : captured.uploads_) {
    if (upload.pinned.expired()) throw freed_upload(upload.place);
  }
  return std::move(self->captured_);
}

void Capturing::abandon() {
  try {
    end();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody wants the program
  }
}

}  // namespace teletensor::device
