#include "server/worker/interpreter.h"

namespace teletensor::server {

using Purpose = StorageAccess::Purpose;

Interpreter::Interpreter(Backend& backend, const Quota& quota, CacheFile* cache, Cluster& cluster,
                         Hooks hooks)
    : backend_(backend),
      device_count_(backend.devices().size()),
      storages_(backend, quota),
      budget_(backend, quota, std::move(hooks.ask_for_room)),
      collectives_(cluster, backend, storages_, failures_, checks_, access_,
                   std::move(hooks.settle)),
      filler_(backend, cache),
      files_(parts_, runner_, KeeperClient(std::move(hooks.start_keeper))) {}

template <>
void Interpreter::run(const instruction::Allocate& decoded) {
  const auto& [id, device, size_bytes] = decoded;
  runner_.allocate(create(id.value, device, size_bytes));
}

template <>
void Interpreter::run(const instruction::Free& decoded) {
  runner_.attempt([&] {
    Storage& storage = storages_.at(decoded.id.value);
    if (storage.file) files_.close(storage);
    access_.free(storage);
  });
}

// Even one that covers its storage counts as an update, since only `revive` cures poison.
template <>
void Interpreter::run(const instruction::Write& decoded) {
  runner_.attempt([&] {
    Storage& storage = storages_.at(decoded.id);
    if (storage.file) return files_.write(storage, decoded);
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
  runner_.attempt([&] {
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
  runner_.attempt([&] {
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
  runner_.attempt([&] { trim_memory(); });
}

template <>
void Interpreter::run(const instruction::ResetPeak& decoded) {
  runner_.attempt([&] { budget_.reset_peak(decoded.device); });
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

template <>
void Interpreter::run(const instruction::Replay& decoded) {
  programs_.replay(decoded);
}

template <>
void Interpreter::run(const instruction::Program& decoded) {
  programs_.define(decoded);
}

template <>
void Interpreter::run(const instruction::Drop& decoded) {
  programs_.drop(decoded.program);
}

template <>
void Interpreter::run(const instruction::Open& decoded) {
  files_.open(create(decoded.file, decoded.device, 0), decoded.name);
}

template <>
void Interpreter::run(const instruction::Create& decoded) {
  files_.create(create(decoded.file, DeviceId(), 0), decoded);
}

template <>
void Interpreter::run(const instruction::Save& decoded) {
  files_.save(decoded);
}

template <>
void Interpreter::run(const instruction::Load& decoded) {
  files_.load(decoded);
}

template <>
void Interpreter::run(const instruction::Finish& decoded) {
  files_.finish(decoded.file);
}

template <>
void Interpreter::run(const instruction::Time& decoded) {
  timings_.begin(decoded.tag, decoded.device);
}

template <>
void Interpreter::run(const instruction::Timings& decoded) {
  if (decoded.count > kMaxTimings) throw Error(ErrorKind::kProtocol, "there are too many timings");
  Storage& storage = create(decoded.id, decoded.device, (decoded.count + 1) * sizeof(Timing));
  runner_.allocate(storage);
  if (storage.poison) return;
  storage.poison = runner_.attempt([&] {
    const std::vector<Timing> timings = timings_.take(decoded.count);
    backend_.write(*storage.buffer, 0,
                   {reinterpret_cast<const char*>(timings.data()), storage.size_bytes});
    storage.written = true;
  });
}

void Interpreter::trim_memory() {
  programs_.drop_recordings();
  budget_.trim();
}

std::optional<Interpreter::Code> Interpreter::execute(Code code, bool data_is_cached) {
  data_is_cached_ = data_is_cached;
  collectives_.retire_ended();
  ByteReader instructions(code.instructions);
  ByteReader payload(code.data);
  code_bytes_ += code.instructions.size();
  while (!instructions.done()) {
    const std::size_t left_bytes = instructions.remaining();
    const bool is_timed = timings_.is_open();
    const auto decoded = decoder_.next(instructions, payload);
    if (OpCall* const* const op = std::get_if<OpCall*>(&decoded)) {
      run(**op);
    } else {
      std::visit([this](const auto& each) { this->run(each); },
                 std::get<instruction::Any>(decoded));
      if (programs_.is_paused()) {
        code_bytes_ -= left_bytes;
        return Code{code.instructions.substr(code.instructions.size() - left_bytes),
                    payload.get_raw(payload.remaining())};
      }
    }
    if (is_timed) timings_.end();
    failures_.move_to(code_bytes_ - instructions.remaining() + 1);
  }
  budget_.publish();
  return std::nullopt;
}

Cause Interpreter::come_to_rest() {
  checks_.settle_all();
  collectives_.retire_ended();
  backend_.synchronize();
  return failures_.first_cause();
}

std::string Interpreter::store(std::string_view request) {
  throw_pending_failure();
  return files_.answer(request);
}

Interpreter::Status Interpreter::take_status() {
  timings_.end();
  return {checks_.first_position() - 1, failures_.take_new_incidents(), runner_.take_warnings()};
}

Storage& Interpreter::create(StorageId id, DeviceId device, std::uint64_t size_bytes) {
  Storage& storage = storages_.create(id, device, size_bytes);
  storage.born_at = failures_.position();
  return storage;
}

void Interpreter::run(const OpCall& op) {
  const Cause cause = runner_.run(op, op.seed);
  const Signature& signature = op.definition->signature;
  std::size_t place = 0;
  for (const auto& layout : signature.outputs) {
    if (!layout) continue;
    runner_.fill_new(create(op.outputs[place], signature.device, layout->extent_bytes()), place,
                     cause);
    ++place;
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
  if (storage.file) return storage.file->read(offset_bytes, into);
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
  const OpCall& op = decoder_.asked(bytes);
  const Signature& signature = op.definition->signature;
  const DeviceId device = signature.device;
  // They are older than the next instruction.
  for (const StorageId id : op.outputs) --create(id, device, 0).born_at;

  throw_pending_failure();
  if (const Cause cause = runner_.invoke(op, op.seed)) {
    throw_pending_failure();  // Of a collective that it has waited for.
    throw poisoned_by(cause);
  }
  Call& call = runner_.last_call();
  std::vector<std::unique_ptr<Buffer>> buffers = std::move(call.outputs);
  if (buffers.size() > op.outputs.size()) {
    throw Error(ErrorKind::kUnsupported, signature.describe(), " returned ", buffers.size(),
                " tensors, more than the client made room for; run it on the CPU");
  }
  std::size_t next = 0;
  for (const Result& result : call.results) {
    const auto* const layout = std::get_if<Layout>(&result);
    if (layout == nullptr) continue;
    storages_.quota().claim(device, layout->extent_bytes());
    Storage& storage = storages_.at(op.outputs[next]);
    storage.size_bytes = layout->extent_bytes();
    storage.written = true;
    storages_.give_memory(storage, std::move(buffers.at(next++)));
  }
  return std::move(call.results);
}

}  // namespace teletensor::server
