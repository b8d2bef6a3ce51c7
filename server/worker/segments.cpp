#include "server/worker/segments.h"

#include <map>
#include <set>

namespace teletensor::server {
namespace {

using Kind = Program::Slot::Kind;

// A launch and its copies cost about as much as two ops do.
constexpr std::size_t kLeastOps = 3;
// After this many failed or outdated recordings, a program stays with what it has.
constexpr int kMostSetbacks = 16;

}  // namespace

// It goes through the steps once, and runs none of them. The recorder's memory is taken and given
// back in the order in which a replay will use it.
class Segments::Pass {
 public:
  Pass(const Segments& owner, DeviceId device, Backend& backend, Recorder& recorder,
       OpRunner::Slots storages)
      : owner_(owner),
        program_(owner.program_),
        device_(device),
        backend_(backend),
        recorder_(recorder),
        storages_(storages),
        held_(program_.slots.size()),
        buffers_(program_.slots.size()) {}

  std::vector<Segment> record_all() {
    std::vector<Segment> segments;
    for (std::size_t begin = 0; begin < program_.steps.size();) {
      std::size_t end = begin;
      std::size_t ops = 0;
      for (; end < program_.steps.size() && owner_.is_recordable(end); ++end)
        ops += program_.steps[end].call.definition != nullptr ? 1 : 0;
      end = std::max(end, begin + 1);
      if (ops >= kLeastOps) segments.push_back(record(begin, end));
      for (; begin < end; ++begin) free_after(program_.steps[begin]);
    }
    return segments;
  }

  // After a failure, the steps that it was recording.
  std::pair<std::size_t, std::size_t> suspects;

 private:
  Segment record(std::size_t begin, std::size_t end) {
    Segment segment{.begin = begin, .end = end, .entries = find_entries(begin, end)};
    suspects = {begin, end};
    recorder_.begin();
    try {
      std::vector<std::unique_ptr<Buffer>> copies;
      copies.reserve(segment.entries.size());
      for (Segment::Entry& entry : segment.entries) copies.push_back(find_place(entry));
      for (std::size_t i = begin; i < end; ++i) {
        suspects = {i, i + 1};
        record_step(program_.steps[i]);
        free_after(program_.steps[i]);
      }
    } catch (const std::exception&) {
      abandon();
      throw;
    }
    suspects = {begin, end};
    segment.recording = recorder_.end();
    for (std::size_t i = begin; i < end; ++i) add_exits(program_.steps[i], segment);
    return segment;
  }

  void abandon() {
    try {
      recorder_.end();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error says more
    }
  }

  std::vector<Segment::Entry> find_entries(std::size_t begin, std::size_t end) const {
    std::map<StorageId, StorageUse> uses;
    for (std::size_t i = begin; i < end; ++i) {
      const OpCall& call = program_.steps[i].call;
      for (const auto& [id, operand] : call.tensors) {
        const std::size_t made_in = program_.slot(id).made_in;
        const StorageUse use = use_of(nullptr, *call.definition->operand_arguments[operand],
                                      std::get<View>(call.operands[operand]).offset);
        if (use.size_bytes == 0 || (made_in >= begin && made_in < end)) continue;
        widen(uses.try_emplace(id, use).first->second, use);
      }
      for (const StorageId id : call.outputs) {
        if (program_.slot(id).kind != Kind::kLocal)
          uses[id] = {nullptr, 0, program_.slot(id).size_bytes, Access::kOverwrite};
      }
    }
    std::vector<Segment::Entry> entries;
    entries.reserve(uses.size());
    for (const auto& [id, use] : uses) entries.push_back({id, use});
    return entries;
  }

  // A clean pass has shown that neither range can overflow.
  static void widen(StorageUse& all, const StorageUse& use) {
    const std::uint64_t end_bytes =
        std::max(all.offset_bytes + all.size_bytes, use.offset_bytes + use.size_bytes);
    all.offset_bytes = std::min(all.offset_bytes, use.offset_bytes);
    all.size_bytes = end_bytes - all.offset_bytes;
    if (use.writes()) all.access = Access::kUpdate;
  }

  // Returns the memory for a copy, if the entry needs one.
  std::unique_ptr<Buffer> find_place(Segment::Entry& entry) {
    if (entry.use.size_bytes == 0) return nullptr;
    const auto index = std::size_t(entry.slot);
    std::unique_ptr<Buffer> copy;
    if (owner_.stays_in_place(entry.slot)) {
      buffers_[index] = storages_[index]->buffer.get();
      if (storages_[index]->size_bytes < entry.use.offset_bytes + entry.use.size_bytes)
        throw Error(ErrorKind::kValue, "an input is too small");
    } else {
      if (!held_[index])
        copy = backend_.allocate(device_, entry.use.offset_bytes + entry.use.size_bytes);
      buffers_[index] = copy ? copy.get() : held_[index].get();
      entry.place = recorder_.alias(*buffers_[index]);
    }
    entry.address = recorder_.address(*buffers_[index]);
    return copy;
  }

  void record_step(const Program::Step& step) {
    const OpCall& op = step.call;
    Call call{.operands = op.operands, .is_recorded = true};
    for (const auto& [id, operand] : op.tensors) {
      View& view = std::get<View>(call.operands[operand]);
      const bool is_empty = op.definition->operand_arguments[operand]->layout().extent_bytes() == 0;
      view = is_empty ? View{} : View{buffers_[std::size_t(id)], view.offset};
    }
    if (op.definition != nullptr) op.definition->kernel->run(call);
    for (std::size_t i = 0; i < op.outputs.size(); ++i) {
      const Program::Slot& slot = program_.slot(op.outputs[i]);
      const auto index = std::size_t(op.outputs[i]);
      if (slot.size_bytes == 0) continue;
      if (slot.kind == Kind::kLocal) {
        held_[index] = op.definition != nullptr ? std::move(call.outputs.at(i))
                                                : backend_.allocate(device_, slot.size_bytes);
        buffers_[index] = held_[index].get();
      } else if (op.definition != nullptr) {
        recorder_.copy(*buffers_[index], *call.outputs.at(i), 0, slot.size_bytes);
      }
    }
  }

  void free_after(const Program::Step& step) {
    for (const StorageId id : step.frees) held_[std::size_t(id)] = nullptr;
  }

  void add_exits(const Program::Step& step, Segment& segment) {
    for (const StorageId id : step.call.outputs) {
      const Program::Slot& slot = program_.slot(id);
      if (slot.kind != Kind::kLocal || slot.last_use < segment.end) continue;
      Buffer* const buffer = held_[std::size_t(id)].get();
      segment.exits.push_back({id, buffer != nullptr ? recorder_.alias(*buffer) : nullptr});
    }
  }

  const Segments& owner_;
  const Program& program_;
  DeviceId device_;
  Backend& backend_;
  Recorder& recorder_;
  OpRunner::Slots storages_;
  std::vector<std::unique_ptr<Buffer>> held_;  // By slot: the live locals that segments have made.
  std::vector<Buffer*> buffers_;               // By slot: what the segment in hand uses.
};

Segments::Segments(const Program& program)
    : program_(program),
      can_record_(program.steps.size()),
      has_failed_(program.steps.size()),
      moves_(program.slots.size()) {
  std::set<DeviceId> devices;
  for (const Program::Step& step : program.steps) {
    if (step.call.definition != nullptr) devices.insert(step.call.definition->signature.device);
    for (const StorageId id : step.call.outputs) devices.insert(program.slot(id).device);
  }
  if (devices.size() == 1) device_ = *devices.begin();
}

bool Segments::is_recordable(std::size_t step) const {
  return !has_failed_[step] &&
         (can_record_[step] || program_.steps[step].call.definition == nullptr);
}

// A bound storage moves whenever a step that runs by itself overwrites it, which a failure can
// cause once. An input that has moved will move again.
bool Segments::stays_in_place(StorageId id) const {
  const Program::Slot& slot = program_.slot(id);
  const int moves = moves_[std::size_t(id)];
  if (slot.kind != Kind::kBound) return slot.kind == Kind::kInput && moves == 0;
  return moves < 2 && (slot.made_in == Program::kNever || is_recordable(slot.made_in));
}

void Segments::note_move(StorageId slot) {
  std::uint8_t& moves = moves_[std::size_t(slot)];
  moves = std::min(moves + 1, 2);
  if (std::exchange(is_recorded_, false)) ++setbacks_;
}

void Segments::drop() {
  segments_.clear();
  is_recorded_ = false;
}

bool Segments::is_due() const { return is_warm_ && !is_recorded_ && setbacks_ < kMostSetbacks; }

void Segments::record(Backend& backend, Recorder& recorder, OpRunner::Slots slots) {
  segments_.clear();
  while (device_ && is_due()) {
    Pass pass(*this, *device_, backend, recorder, slots);
    try {
      segments_ = pass.record_all();
      is_recorded_ = true;
    } catch (const std::exception&) {
      const Error error = current_error();
      if (error.kind() == ErrorKind::kSessionEnded) throw;
      setbacks_ = error.kind() == ErrorKind::kOutOfMemory ? kMostSetbacks : setbacks_ + 1;
      // Each layer of a model has the same ops, and they would all fail in turn.
      const auto [first, end] = pass.suspects;
      const Definition* const culprit =
          end == first + 1 ? program_.steps[first].call.definition : nullptr;
      for (std::size_t i = 0; i < program_.steps.size(); ++i) {
        const bool is_alike = culprit != nullptr && program_.steps[i].call.definition == culprit;
        if (is_alike || (i >= first && i < end)) has_failed_[i] = true;
      }
    }
  }
}

}  // namespace teletensor::server
