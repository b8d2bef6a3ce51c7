#include "server/worker/interpreter.h"

#include <limits>

namespace teletensor::server {
namespace {

using Purpose = StorageAccess::Purpose;

constexpr std::uint64_t kMaxSizeBytes = std::numeric_limits<std::int64_t>::max();
constexpr std::size_t kMaxWarnings = 16;
constexpr std::size_t kMaxWarningBytes = 1024;

std::uint64_t output_bytes(const Signature& signature) {
  std::uint64_t total = 0;
  for (const auto& output : signature.outputs) {
    if (output) total = std::min(total + output->extent_bytes(), kMaxSizeBytes);
  }
  return total;
}

StorageUse use_of(Storage& storage, const Argument& argument, std::uint64_t offset) {
  const Layout& layout = argument.layout();
  const Access access = argument.flags.access;
  StorageUse use{&storage, 0, layout.extent_bytes(),
                 access == Access::kOverwrite && !layout.dense() ? Access::kUpdate : access};
  if (use.size_bytes > 0 &&
      __builtin_mul_overflow(offset, info(layout.dtype()).size_bytes, &use.offset_bytes))
    use.offset_bytes = UINT64_MAX;  // That lies outside any storage.
  return use;
}

}  // namespace

Interpreter::Interpreter(Backend& backend, const Quota& quota, CacheFile* cache, Cluster& cluster,
                         Collectives::Settle settle)
    : backend_(backend),
      device_count_(backend.devices().size()),
      storages_(backend, quota),
      budget_(backend, quota),
      collectives_(cluster, backend, storages_, failures_, checks_, access_, std::move(settle)),
      filler_(backend, cache) {}

template <class Action>
Cause Interpreter::attempt(const Action& action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception&) {
    const Error error = current_error();
    if (ends_session(error)) throw;
    checks_.settle_all();  // One of those may be the first failure.
    return failures_.fail(error);
  }
}

template <>
void Interpreter::run(const instruction::Allocate& decoded) {
  const auto& [id, device, size_bytes] = decoded;
  if (size_bytes >= kMaxSizeBytes)
    throw Error(ErrorKind::kProtocol, "size ", size_bytes, " is out of range");
  collectives_.make_room(device, size_bytes);
  Storage& storage = create(id.value, device, size_bytes);
  storage.poison = attempt([&] {
    storages_.quota().claim(storage.device, storage.size_bytes);
    budget_.make_room(storage.device, storage.size_bytes);
    storages_.provide_memory(storage);
  });
}

template <>
void Interpreter::run(const instruction::Free& decoded) {
  attempt([&] { access_.free(storages_.at(decoded.id.value)); });
}

// Even one that covers its storage counts as an update, since only `revive` cures poison.
template <>
void Interpreter::run(const instruction::Write& decoded) {
  attempt([&] {
    Storage& storage = storages_.at(decoded.id);
    const StorageUse use{&storage, decoded.offset_bytes, decoded.size_bytes, Access::kUpdate};
    if (const Cause cause = access_.acquire(use, Purpose::kTransfer).refusal) {
      access_.skip({&use, 1}, cause);
    } else if (!decoded.bytes.empty()) {
      backend_.write(*storage.buffer, decoded.offset_bytes, decoded.bytes);
      storage.written = true;
      filler_.note_upload(storage, decoded.offset_bytes, decoded.size_bytes, data_is_cached_,
                          ops());
    }
  });
}

template <>
void Interpreter::run(const instruction::Revive& decoded) {
  attempt([&] {
    Storage& storage = storages_.at(decoded.id);
    if (access_.acquire({.storage = &storage, .access = Access::kOverwrite}, Purpose::kTransfer)
            .refusal)
      return;
    storage.poison = nullptr;
    storage.held_in_incident = 0;
  });
}

template <>
void Interpreter::run(const instruction::Abandon& decoded) {
  attempt([&] {
    Storage& storage = storages_.at(decoded.id);
    access_.acquire({.storage = &storage, .access = Access::kUpdate}, Purpose::kTransfer);
    if (storage.size_bytes == 0) return;
    storage.poison = failures_.new_cause(
        Error(ErrorKind::kRuntime, "its upload was interrupted; copy it again"));
  });
}

template <>
void Interpreter::run(const instruction::Define& decoded) {
  decoder_.define(decoded.signature);
}

template <>
void Interpreter::run(const instruction::Forget& /*decoded*/) {
  checks_.settle_all();  // They refer to their signatures.
  decoder_.forget();
}

template <>
void Interpreter::run(const instruction::Thread& decoded) {
  failures_.enter_thread(decoded.number);
}

template <>
void Interpreter::run(const instruction::Start& decoded) {
  collectives_.start(decoded.report, decoded.request);
}

template <>
void Interpreter::run(const instruction::Relative& /*decoded*/) {
  decoder_.use_relative_ids();
}

template <>
void Interpreter::run(const instruction::Trim& /*decoded*/) {
  attempt([&] { budget_.trim(); });
}

template <>
void Interpreter::run(const instruction::ResetPeak& decoded) {
  attempt([&] { budget_.reset_peak(decoded.device); });
}

template <>
void Interpreter::run(const instruction::Hold& /*decoded*/) {
  failures_.hold();
}

template <>
void Interpreter::run(const instruction::Recover& decoded) {
  checks_.settle_all();  // Those that the incident has overtaken must not start another.
  failures_.recover(decoded.incident);
}

template <>
void Interpreter::run(const instruction::Commit& /*decoded*/) {
  collectives_.wait_for_thread(/*only_reductions=*/true);
}

void Interpreter::execute(std::string_view code, std::string_view data, bool data_is_cached) {
  data_is_cached_ = data_is_cached;
  collectives_.retire_ended();
  ByteReader instructions(code);
  ByteReader payload(data);
  code_bytes_ += code.size();
  while (!instructions.done()) {
    const auto decoded = decoder_.next(instructions, payload);
    if (OpCall* const* const op = std::get_if<OpCall*>(&decoded)) {
      run(**op);
    } else {
      std::visit([this](const auto& each) { this->run(each); },
                 std::get<instruction::Any>(decoded));
    }
    failures_.move_to(code_bytes_ - instructions.remaining() + 1);
  }
  budget_.publish();
}

Interpreter::Status Interpreter::take_status() {
  return {checks_.first_position() - 1, failures_.take_new_incidents(),
          std::exchange(warnings_, {})};
}

Storage& Interpreter::create(StorageId id, DeviceId device, std::uint64_t size_bytes) {
  Storage& storage = storages_.create(id, device, size_bytes);
  storage.born_at = failures_.position();
  return storage;
}

// Gives the call its operands, each view with its buffer.
Cause Interpreter::bind_tensors(OpCall& op) {
  for (const auto& [id, operand] : op.tensors) {
    uses_.push_back(use_of(storages_.at(id), *op.definition->operand_arguments[operand],
                           std::get<View>(op.operands[operand]).offset));
  }
  Lease lease = access_.acquire(uses_, Purpose::kOp);
  if (lease.refusal) return std::move(lease.refusal);
  depends_on_ = lease.depends_on;
  call_.operands.swap(op.operands);
  call_.seed = op.seed;
  for (std::size_t i = 0; i < uses_.size(); ++i) {
    View& view = std::get<View>(call_.operands[op.tensors[i].operand]);
    view = uses_[i].size_bytes == 0 ? View{} : View{uses_[i].storage->buffer.get(), view.offset};
  }
  return nullptr;
}

void Interpreter::note_updates(const Signature& signature) {
  const PendingChecks::Set own = call_.check ? 1 : 0;
  if (call_.check) depends_on_ = checks_.add(std::move(call_.check), signature, depends_on_);
  for (const StorageUse& use : uses_) {
    if (!use.writes()) continue;
    Storage& storage = *use.storage;
    // If the op's own check fails, the storage has what it had before, which may be no values.
    const PendingChecks::Set holding = storage.written && !storage.poison ? own : 0;
    if (storage.size_bytes > 0) checks_.mark(storage, depends_on_ | (own & ~holding), holding);
    Failures::note_write(storage);
    if (storage.buffer) ++storage.buffer->version;  // The kernel may have looked at it first.
  }
  depends_on_ |= own;
}

Cause Interpreter::invoke(OpCall& op) {
  ops_.store(ops() + 1, std::memory_order_relaxed);
  uses_.clear();
  call_.outputs.clear();
  call_.results.clear();
  call_.check = nullptr;
  call_.warnings.clear();
  Definition& definition = *op.definition;
  const Signature& signature = definition.signature;
  const std::uint64_t size_bytes = output_bytes(signature);
  collectives_.make_room(signature.device, size_bytes);
  try {
    if (Cause cause = bind_tensors(op)) return cause;
    if (!definition.kernel) definition.kernel = backend_.prepare(signature);
    storages_.quota().claim(signature.device, size_bytes);
    budget_.make_room(signature.device, size_bytes);
    call_.takes_check = signature.declares_outputs;
    definition.kernel->run(call_);
  } catch (const std::exception&) {
    call_.outputs.clear();
    storages_.quota().account(signature.device, 0);
    const Error error = current_error();
    if (error.kind() == ErrorKind::kSessionEnded) throw;  // The op only happened to notice.
    throw in_op(error, signature);
  }
  note_updates(signature);
  keep_warnings(signature);
  return nullptr;
}

void Interpreter::keep_warnings(const Signature& signature) {
  for (const std::string& warning : call_.warnings) {
    std::string text = concat(warning, " (in ", signature.op, ", on the server)");
    text.resize(std::min(text.size(), kMaxWarningBytes));
    if (warnings_.size() < kMaxWarnings && std::ranges::count(warnings_, text) == 0)
      warnings_.push_back(std::move(text));
  }
}

void Interpreter::run(OpCall& op) {
  Cause cause;
  if (Cause failure = attempt([&] { cause = invoke(op); })) cause = std::move(failure);
  if (cause) access_.skip(uses_, cause);

  const Signature& signature = op.definition->signature;
  std::size_t next = 0;
  for (const auto& layout : signature.outputs) {
    if (!layout) continue;
    const std::size_t place = next++;
    Storage& storage = create(op.outputs[place], signature.device, layout->extent_bytes());
    storage.poison = cause;
    storage.written = !cause;
    if (cause) continue;
    checks_.mark(storage, depends_on_);
    storages_.give_memory(storage, std::move(call_.outputs.at(place)));
  }
}

void Interpreter::throw_pending_failure() {
  checks_.settle_all();
  failures_.report();
}

void Interpreter::synchronize() {
  collectives_.wait_for_thread();
  throw_pending_failure();
  backend_.synchronize();
}

void Interpreter::read(StorageId id, std::uint64_t offset_bytes, std::span<char> into) {
  filler_.note_readback();
  throw_pending_failure();
  Storage& storage = storages_.at(id);
  const Lease lease = access_.acquire({&storage, offset_bytes, into.size()}, Purpose::kReadback);
  throw_pending_failure();  // Of a collective that it has waited for.
  if (lease.refusal) throw poisoned_by(lease.refusal);
  if (!into.empty()) backend_.read(*storage.buffer, offset_bytes, into);
}

std::vector<Result> Interpreter::memory(DeviceId device) {
  if (std::size_t(device) >= device_count_)
    throw Error(ErrorKind::kProtocol, "there is no such device");
  throw_pending_failure();
  return budget_.report(device);
}

std::vector<Result> Interpreter::ask(std::string_view bytes) {
  OpCall& op = decoder_.asked(bytes);
  const Signature& signature = op.definition->signature;
  const DeviceId device = signature.device;
  // They are older than the next instruction.
  for (const StorageId id : op.outputs) --create(id, device, 0).born_at;

  throw_pending_failure();
  if (const Cause cause = invoke(op)) {
    throw_pending_failure();  // Of a collective that it has waited for.
    throw poisoned_by(cause);
  }
  std::vector<std::unique_ptr<Buffer>> buffers = std::move(call_.outputs);
  if (buffers.size() > op.outputs.size()) {
    throw Error(ErrorKind::kUnsupported, signature.describe(), " returned ", buffers.size(),
                " tensors, more than the client made room for; run it on the CPU");
  }
  std::size_t next = 0;
  for (const Result& result : call_.results) {
    const auto* const layout = std::get_if<Layout>(&result);
    if (layout == nullptr) continue;
    storages_.quota().claim(device, layout->extent_bytes());
    Storage& storage = storages_.at(op.outputs[next]);
    storage.size_bytes = layout->extent_bytes();
    storage.written = true;
    storages_.give_memory(storage, std::move(buffers.at(next++)));
  }
  return std::move(call_.results);
}

}  // namespace teletensor::server
