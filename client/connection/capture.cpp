#include "client/connection/capture.h"

#include "client/connection/stream.h"

namespace teletensor::client {
namespace {

std::uint64_t new_serial() {
  static std::atomic<std::uint64_t> last = std::uint64_t{1} << 63;
  return ++last;
}

void put_slots(ByteWriter& out, const std::vector<StorageId>& slots) {
  out.put_uint(slots.size());
  for (const StorageId slot : slots) out.put_enum(slot);
}

}  // namespace

Capture::Capture(Locate locate) : locate_(locate), serial_(new_serial()) {
  refuse("another capture", "end this one first");
  current_ = this;
}

Capture::~Capture() {
  try {
    if (program_) end();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody wants the program
  }
}

void Capture::fail(std::string_view what, std::string_view remedy) {
  const std::string place = locate_ != nullptr ? concat(", at ", locate_()) : "";
  const std::string cause = concat(what, " can't be captured in a graph", place, "; ", remedy);
  if (!refusal_) refusal_ = cause;
  throw Error(ErrorKind::kRuntime, cause);
}

void Capture::add_input(StorageId id) { inputs_.push_back(slots_[id] = encoder_.new_id()); }

void Capture::put_allocation(StorageId id, DeviceId device, std::uint64_t size_bytes) {
  made_[id] = {device, size_bytes};
  encoder_.put(instruction::Allocate{{slots_[id] = encoder_.new_id()}, device, size_bytes});
  ++steps_;
}

std::vector<StorageId> Capture::put_call(const EncodedSignature& signature,
                                         const Operands& operands,
                                         std::span<const StorageId> outputs) {
  auto found = signatures_.find(signature.bytes);
  if (found == signatures_.end()) {
    Known added{{signature.bytes}, Signature::decode(signature.bytes)};
    found = signatures_.emplace(signature.bytes, std::move(added)).first;
    is_too_large_ |= !encoder_.has_room_for(signature);
  }
  Known& known = found->second;
  std::vector<StorageId> newly_bound;
  const std::vector<const Argument*> arguments = known.signature.operand_arguments();
  auto argument = arguments.begin();
  const auto slot_of = [&](StorageId id) {
    while ((*argument)->kind != ArgumentKind::kTensor) ++argument;
    if ((*argument++)->flags.access != Access::kRead) written_.insert(id);
    if (id == StorageId::kEmpty) return id;
    const auto [slot, is_new] = slots_.try_emplace(id);
    if (is_new) {
      slot->second = encoder_.new_id();
      program_->bound.emplace(newly_bound.emplace_back(id), known.signature.op);
    }
    return slot->second;
  };
  Operands in_slots;
  operands.copy_to(in_slots.bytes, slot_of, &in_slots.view_starts);
  std::vector<StorageId> output_slots(outputs.size());
  encoder_.define(known.encoded);
  encoder_.put_call(known.encoded, in_slots, output_slots);
  std::size_t next = 0;
  for (const std::optional<Layout>& layout : known.signature.outputs) {
    if (!layout) continue;
    made_[outputs[next]] = {known.signature.device, layout->extent_bytes()};
    slots_[outputs[next]] = output_slots[next];
    ++next;
  }
  calls_.push_back(&known);
  ++steps_;
  ++program_->ops;
  guessed_seconds_ += signature.guessed_seconds;
  return newly_bound;
}

bool Capture::add_output(StorageId id) {
  return stream_ != nullptr && stream_->with_lock([&] {
    if (!made_.contains(id)) return false;
    outputs_.push_back(slots_.at(id));
    return true;
  });
}

std::string Capture::encode() {
  ByteWriter out;
  out.put_enum(encoder_.new_id());
  out.put_uint(program_->bound.size());
  for (const auto& [id, first_op] : program_->bound) {
    out.put_enum(slots_.at(id));
    out.put_enum(id);
  }
  put_slots(out, inputs_);
  put_slots(out, outputs_);
  out.put_uint(strides.size());
  for (const std::uint64_t stride : strides) out.put_fixed(stride);
  draws_.erase(steps_);  // That op was refused.
  out.put_uint(draws_.size());
  for (const auto& [step, generator] : draws_) {
    out.put_uint(step);
    out.put_uint(generator);
  }
  out.put_bytes(encoder_.take());
  return std::string(out.view());
}

std::string Capture::describe() const {
  std::string text;
  for (const Known* call : calls_) text += call->signature.describe() + "\n";
  return text;
}

std::shared_ptr<Program> Capture::end() {
  if (current_ == this) current_ = nullptr;
  if (stream_ != nullptr) return stream_->end_capture(*this);
  program_ = nullptr;
  return nullptr;
}

}  // namespace teletensor::client
