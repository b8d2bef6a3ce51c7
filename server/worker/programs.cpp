#include "server/worker/programs.h"

#include "shared/base/split_mix.h"

namespace teletensor::server {

using Kind = Program::Slot::Kind;

// One `replay` instruction.
class Programs::Replay {
 public:
  Replay(Programs& owner, Defined& defined, std::string_view arguments)
      : owner_(owner),
        parts_(owner.parts_),
        runner_(owner.runner_),
        program_(defined.program),
        segments_(defined.segments),
        slots_(program_.slots.size()),
        states_(program_.strides.size()) {
    if (const std::optional<DeviceId> device = segments_.device()) {
      device_ = *device;
      runner_.attempt([&] { recorder_ = owner.recorder_for(device_); });
    }
    ByteReader in(arguments);
    const auto next_id = [&] { return StorageId(in.get_below(kMaxStorages, "storage id")); };
    storage(StorageId::kEmpty) = parts_.storages.find(StorageId::kEmpty);
    for (const auto& [slot, id, born_at] : program_.bound) {
      Storage* const found = parts_.storages.find(id);
      take_parameter(slot, found != nullptr && found->born_at == born_at ? found : nullptr);
    }
    for (const StorageId slot : program_.inputs)
      take_parameter(slot, parts_.storages.find(next_id()));
    for (const StorageId slot : program_.outputs) output_ids_[slot] = next_id();
    for (std::uint64_t& state : states_) state = in.get_fixed<std::uint64_t>();
    if (!in.done()) throw Error(ErrorKind::kProtocol, "a replay has arguments left over");
  }

  // The pass after a failed one notes all that is skipped, and later ones would add nothing.
  void run(std::uint64_t times) {
    std::uint64_t pass = std::exchange(owner_.passes_before_pause_, 0);
    for (std::size_t i = 0; i < states_.size(); ++i) states_[i] += pass * program_.strides[i];
    for (bool has_failed = false; pass < times;) {
      const bool may_record = recorder_ != nullptr && parameters_are_plain();
      if (may_record && segments_.is_due()) segments_.record(parts_.backend, *recorder_, slots_);
      const std::uint64_t ops = runner_.ops();
      const bool is_clean = run_pass(may_record ? segments_.all() : std::span<const Segment>());
      if (is_clean) segments_.note_clean_pass();
      if (is_clean) owner_.passes_.store(owner_.passes() + 1, std::memory_order_relaxed);
      if (std::exchange(has_failed, !is_clean) || runner_.ops() == ops) break;
      for (std::size_t i = 0; i < states_.size(); ++i) states_[i] += program_.strides[i];
      if (++pass == times) break;
      parts_.collectives.retire_ended();
      parts_.budget.publish();
      if (!is_clean || !owner_.wants_pause_) continue;
      owner_.passes_before_pause_ = pass;
      break;
    }
    for (Storage* const stand_in : stand_ins_) parts_.storages.free(*stand_in);
  }

 private:
  Storage*& storage(StorageId slot) { return slots_[std::size_t(slot)]; }

  // A storage that is gone gets a poisoned stand-in, so the usual rules skip what needs it.
  void take_parameter(StorageId slot, Storage* found) {
    if (found == nullptr) {
      found = stand_ins_.emplace_back(&parts_.storages.create_local(slot, {}, 0));
      found->written = true;
      found->poison = runner_.attempt(
          [] { throw Error(ErrorKind::kValue, "a tensor that this program uses has been freed"); });
    }
    parameters_.push_back(storage(slot) = found);
  }

  // A recording takes each for memory of its own on one device, and so can't have one twice.
  bool parameters_are_plain() {
    const auto is_plain = [&](const Storage* each) {
      return each->device == device_ && (each->buffer || each->size_bytes == 0);
    };
    if (!stand_ins_.empty() || !std::ranges::all_of(parameters_, is_plain)) return false;
    if (program_.inputs.empty()) return true;
    std::ranges::sort(parameters_);
    return std::ranges::adjacent_find(parameters_) == parameters_.end();
  }

  bool run_pass(std::span<const Segment> segments) {
    is_clean_ = true;
    for (std::size_t next = 0; next < program_.steps.size();) {
      std::size_t end = next + 1;
      bool is_launched = false;
      if (!segments.empty() && segments.front().begin == next) {
        is_launched = launch(segments.front());
        if (is_launched) end = segments.front().end;
        segments = segments.subspan(1);
      }
      if (!is_launched) run_step(next);
      for (; next < end; ++next) {
        for (const StorageId slot : program_.steps[next].frees) {
          if (storage(slot) != nullptr)
            parts_.storages.free(*std::exchange(storage(slot), nullptr));
        }
      }
    }
    return is_clean_;
  }

  Storage& create(StorageId slot) {
    const auto& [kind, made_in, last_use, device, size_bytes] = program_.slot(slot);
    Storage& made = kind == Kind::kLocal
                        ? parts_.storages.create_local(slot, device, size_bytes)
                        : parts_.storages.create(output_ids_.at(slot), device, size_bytes);
    made.born_at = parts_.failures.position();
    return *(storage(slot) = &made);
  }

  void run_step(std::size_t index) {
    const auto& [op, generator, frees] = program_.steps[index];
    if (op.definition == nullptr) {
      for (const StorageId slot : op.outputs) {
        runner_.allocate(create(slot));
        is_clean_ &= !storage(slot)->poison;
      }
      return;
    }
    const Cause cause =
        runner_.run(op, generator ? split_mix(states_[*generator] + op.seed) : op.seed, slots_);
    is_clean_ &= !cause;
    if (!cause) segments_.note_step(index, runner_.last_call().can_be_recorded);
    for (std::size_t i = 0; i < op.outputs.size(); ++i) {
      Storage* const bound = storage(op.outputs[i]);
      bound != nullptr ? runner_.fill_overwritten(*bound, i, cause)
                       : runner_.fill_new(create(op.outputs[i]), i, cause);
    }
  }

  // False if its steps must run one by one this time.
  bool launch(const Segment& segment) {
    if (!find_uses(segment) || !runner_.lease_for_recording(uses_)) return false;
    std::map<StorageId, std::unique_ptr<Buffer>> outputs;
    const Cause cause = runner_.attempt([&] {
      allocate_outputs(segment, outputs);
      copy_and_launch(segment, outputs);
    });
    is_clean_ &= !cause;
    runner_.finish_recording(segment.end - segment.begin, cause);
    for (const Segment::Entry& entry : segment.entries) {
      if (storage(entry.slot) == nullptr)
        runner_.fill_new(create(entry.slot), std::move(outputs[entry.slot]), cause);
    }
    for (const auto& [slot, place] : segment.exits)
      runner_.fill_new(create(slot), place ? recorder_->alias(*place) : nullptr, cause);
    return true;
  }

  bool find_uses(const Segment& segment) {
    bool is_in_place = true;
    uses_.clear();
    for (const Segment::Entry& entry : segment.entries) {
      Storage* const found = storage(entry.slot);
      if (found == nullptr) continue;  // It is an output that the segment makes.
      uses_.emplace_back(entry.use).storage = found;
      if (entry.use.size_bytes == 0) continue;
      if (!found->buffer) return false;
      if (entry.place || recorder_->address(*found->buffer) == entry.address) continue;
      segments_.note_move(entry.slot);
      is_in_place = false;
    }
    return is_in_place;
  }

  void allocate_outputs(const Segment& segment,
                        std::map<StorageId, std::unique_ptr<Buffer>>& outputs) {
    std::uint64_t total_bytes = 0;
    for (const Segment::Entry& entry : segment.entries)
      total_bytes += storage(entry.slot) == nullptr ? entry.use.size_bytes : 0;
    if (total_bytes == 0) return;
    parts_.budget.with_room(
        device_, total_bytes, /*can_repeat=*/[] { return true; },
        [&] {
          outputs.clear();
          for (const Segment::Entry& entry : segment.entries) {
            if (storage(entry.slot) == nullptr && entry.place)
              outputs[entry.slot] = parts_.backend.allocate(device_, entry.use.size_bytes);
          }
        });
  }

  void copy_and_launch(const Segment& segment,
                       const std::map<StorageId, std::unique_ptr<Buffer>>& outputs) {
    const auto for_each_elsewhere = [&](const auto& copy) {
      for (const Segment::Entry& entry : segment.entries) {
        if (!entry.place) continue;
        const Storage* const found = storage(entry.slot);
        Buffer& own = found != nullptr ? *found->buffer : *outputs.at(entry.slot);
        if (recorder_->address(own) != entry.address) copy(own, *entry.place, entry.use);
      }
    };
    for_each_elsewhere([&](Buffer& own, Buffer& place, const StorageUse& use) {
      if (use.access != Access::kOverwrite)
        recorder_->copy(place, own, use.offset_bytes, use.size_bytes);
    });
    segment.recording->launch();
    for_each_elsewhere([&](Buffer& own, Buffer& place, const StorageUse& use) {
      if (use.writes()) recorder_->copy(own, place, use.offset_bytes, use.size_bytes);
    });
  }

  Programs& owner_;
  Machinery parts_;
  OpRunner& runner_;
  const Program& program_;
  Segments& segments_;
  Recorder* recorder_ = nullptr;  // If there is one, all the steps are on `device_`.
  DeviceId device_{};
  std::vector<Storage*> slots_;       // Null for those that are not made yet, or no longer needed.
  std::vector<Storage*> parameters_;  // The bound storages and the inputs, in no order.
  std::vector<Storage*> stand_ins_;
  std::map<StorageId, StorageId> output_ids_;  // By slot.
  std::vector<std::uint64_t> states_;          // By generator.
  std::vector<StorageUse> uses_;
  bool is_clean_ = true;  // Whether all of this pass has run so far.
};

void Programs::define(const instruction::Program& decoded) {
  size_bytes_ += decoded.piece.size();
  if (decoded.number >= kMaxPrograms || size_bytes_ > kMaxProgramTableBytes)
    throw Error(ErrorKind::kProtocol, "the table of programs is full");
  if (defined_.contains(decoded.number))
    throw Error(ErrorKind::kProtocol, "program ", decoded.number, " already exists");
  unfinished_[decoded.number] += decoded.piece;
  if (!decoded.is_last) return;
  Program& program =
      defined_
          .try_emplace(decoded.number, std::move(unfinished_.extract(decoded.number).mapped()),
                       parts_.backend.devices().size())
          .first->second.program;
  bind(program);
  // An op that is refused here is refused again by each replay, as that op's failure.
  runner_.attempt([&] {
    for (const Program::Step& step : program.steps) {
      Definition* const definition = step.call.definition;
      if (definition == nullptr || definition->kernel) continue;
      try {
        definition->kernel = runner_.prepare(definition->signature);
      } catch (const std::exception&) {
        throw in_op(current_error(), definition->signature);
      }
    }
  });
}

void Programs::bind(Program& program) {
  const Cause unmade = parts_.failures.new_cause(
      Error(ErrorKind::kRuntime, "it is a result of a graph that has not run yet; replay that"));
  for (Program::Binding& binding : program.bound) {
    Storage* const storage = parts_.storages.find(binding.id);
    if (storage == nullptr) continue;  // No storage is born at 0, so each replay will fail.
    binding.born_at = storage->born_at;
    const Program::Slot& slot = program.slot(binding.slot);
    if (slot.made_in == Program::kNever) continue;
    if (slot.device != storage->device || slot.size_bytes != storage->size_bytes)
      throw Error(ErrorKind::kProtocol, "a program's result doesn't fit the storage for it");
    if (!storage->written && !storage->poison && storage->size_bytes > 0) storage->poison = unmade;
  }
}

Programs::Defined& Programs::at(std::uint64_t number) {
  const auto found = defined_.find(number);
  if (found == defined_.end())
    throw Error(ErrorKind::kProtocol, "program ", number, " is not defined");
  return found->second;
}

void Programs::replay(const instruction::Replay& decoded) {
  Defined& defined = at(decoded.program);
  if (decoded.times != 1 && !defined.program.outputs.empty())
    throw Error(ErrorKind::kProtocol, "a program with outputs must run once");
  Replay(*this, defined, decoded.arguments).run(decoded.times);
}

void Programs::drop(std::uint64_t number) {
  size_bytes_ -= at(number).program.bytes.size();
  parts_.checks.settle_all();  // They refer to their signatures.
  defined_.erase(number);
  if (defined_.empty()) recorders_.clear();
}

void Programs::drop_recordings() {
  for (auto& [number, defined] : defined_) defined.segments.drop();
  recorders_.clear();
}

Recorder* Programs::recorder_for(DeviceId device) {
  const auto known = recorders_.find(device);
  return (known != recorders_.end() ? known->second
                                    : recorders_[device] = parts_.backend.recorder(device))
      .get();
}

}  // namespace teletensor::server
