#include "server/worker/interpreter.h"

#include <limits>
#include <new>

#include "shared/ops/relative_ids.h"

namespace teletensor::server {
namespace {

constexpr std::uint64_t kMaxSizeBytes = std::numeric_limits<std::int64_t>::max();
constexpr std::size_t kMaxWarnings = 16;
constexpr std::size_t kMaxWarningBytes = 1024;

StorageId plain_id(ByteReader& code) {
  return StorageId(code.get_below(kMaxStorages, "storage id"));
}

std::uint64_t output_bytes(const Signature& signature) {
  std::uint64_t total = 0;
  for (const auto& output : signature.outputs) {
    if (output) total = std::min(total + output->extent_bytes(), kMaxSizeBytes);
  }
  return total;
}

}  // namespace

Interpreter::Interpreter(Backend& backend, const Quota& quota, CacheFile* cache, Cluster& cluster,
                         Collectives::Settle settle)
    : backend_(backend),
      device_count_(backend.devices().size()),
      storages_(backend, quota),
      budget_(backend, quota),
      collectives_(cluster, backend, storages_, failures_, checks_, std::move(settle)),
      filler_(backend, cache) {}

bool Interpreter::TensorOperand::replaces_all() const {
  const Layout& layout = argument->layout();
  return argument->flags.access == Access::kOverwrite && layout.dense() &&
         layout.extent_bytes() == storage->size_bytes;
}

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

void Interpreter::execute(std::string_view code, std::string_view data, bool data_is_cached) {
  data_is_cached_ = data_is_cached;
  collectives_.retire_ended();
  ByteReader instructions(code);
  ByteReader payload(data);
  code_bytes_ += code.size();
  while (!instructions.done()) {
    step(instructions.get_uint(), instructions, payload);
    failures_.move_to(code_bytes_ - instructions.remaining() + 1);
  }
  budget_.publish();
}

Interpreter::Status Interpreter::take_status() {
  return {checks_.first_position() - 1, failures_.take_new_incidents(),
          std::exchange(warnings_, {})};
}

void Interpreter::step(std::uint64_t opcode, ByteReader& code, ByteReader& data) {
  if (opcode >= std::uint64_t(Opcode::kFirstSignature)) {
    run(definition(opcode - std::uint64_t(Opcode::kFirstSignature)), code);
    return;
  }
  switch (Opcode(opcode)) {
    case Opcode::kAllocate: {
      const StorageId id = decode_id(code, last_allocated_);
      const auto device = DeviceId(code.get_below(device_count_, "device"));
      allocate(id, device, code.get_below(kMaxSizeBytes, "size"));
      return;
    }
    case Opcode::kFree:
      attempt([&] {
        Storage& storage = storages_.at(decode_id(code, last_freed_));
        filler_.before_free(storage);
        collectives_.free(storage);
      });
      return;
    case Opcode::kWrite: {
      const StorageId id = plain_id(code);
      const std::uint64_t offset = code.get_uint();
      write(id, offset, data.get_raw(code.get_uint()));
      return;
    }
    case Opcode::kRevive:
      attempt([&] { revive(exclusive(plain_id(code))); });
      return;
    case Opcode::kAbandon:
      attempt([&] {
        Storage& storage = exclusive(plain_id(code));
        if (storage.size_bytes == 0) return;
        storage.poison = failures_.new_cause(
            Error(ErrorKind::kRuntime, "its upload was interrupted; copy it again"));
      });
      return;
    case Opcode::kDefine:
      define(code.get_bytes());
      return;
    case Opcode::kForget:
      checks_.settle_all();
      definitions_.clear();
      definition_bytes_ = 0;
      return;
    case Opcode::kThread:
      failures_.enter_thread(code.get_uint());
      return;
    case Opcode::kStart: {
      const std::uint64_t report = code.get_uint();
      filler_.finish_all();
      collectives_.start(report, code.get_bytes());
      return;
    }
    case Opcode::kRelative:
      ids_are_relative_ = true;
      return;
    case Opcode::kTrim:
      attempt([&] { budget_.trim(); });
      return;
    case Opcode::kResetPeak:
      attempt([&] { budget_.reset_peak(DeviceId(code.get_below(device_count_, "device"))); });
      return;
    case Opcode::kHold:
      failures_.hold();
      return;
    case Opcode::kRecover:
      checks_.settle_all();  // Those that the incident has overtaken must not start another.
      failures_.recover(code.get_uint());
      return;
    case Opcode::kCommit:
      collectives_.wait_for_thread(/*only_reductions=*/true);
      return;
    default:
      throw Error(ErrorKind::kProtocol, "there is no instruction ", opcode);
  }
}

Storage& Interpreter::create(StorageId id, DeviceId device, std::uint64_t size_bytes) {
  Storage& storage = storages_.create(id, device, size_bytes);
  storage.born_at = failures_.position();
  return storage;
}

Storage& Interpreter::exclusive(StorageId id) {
  Storage& storage = storages_.at(id);
  collectives_.wait_for(storage, 0, kMaxSizeBytes, /*writes=*/true);
  checks_.settle(checks_.due_before_changing(storage));
  return storage;
}

void Interpreter::allocate(StorageId id, DeviceId device, std::uint64_t size_bytes) {
  collectives_.make_room(device, size_bytes);
  Storage& storage = create(id, device, size_bytes);
  storage.poison = attempt([&] {
    storages_.quota().claim(device, size_bytes);
    budget_.make_room(device, size_bytes);
    storages_.provide_memory(storage);
  });
}

void Interpreter::revive(Storage& storage) {
  if (failures_.blocks_writing(storage)) return;
  storages_.provide_memory(storage);
  storage.poison = nullptr;
  storage.held_in_incident = 0;
}

void Interpreter::write(StorageId id, std::uint64_t offset_bytes, std::string_view bytes) {
  attempt([&] {
    Storage& storage = storages_.at(id);
    collectives_.wait_for(storage, offset_bytes, bytes.size(), /*writes=*/true);
    check_range(storage, offset_bytes, bytes.size());
    checks_.settle(checks_.due_before_changing(storage));
    Cause cause = failures_.blocks_reading(storage);
    if (!cause) cause = failures_.blocks_writing(storage);
    if (cause) {
      failures_.skip_update(storage, cause);
    } else if (!bytes.empty()) {
      filler_.before_change(storage, offset_bytes);
      ++storage.buffer->version;
      backend_.write(*storage.buffer, offset_bytes, bytes);
      storage.written = true;
      filler_.note_upload(storage, offset_bytes, bytes.size(), data_is_cached_, ops());
    }
  });
}

void Interpreter::define(std::string_view bytes) {
  definition_bytes_ += bytes.size();
  if (definitions_.size() == kMaxSignatures || definition_bytes_ > kMaxSignatureTableBytes) {
    throw Error(ErrorKind::kProtocol, "the table of signatures is full");
  }
  Definition& added = definitions_.emplace_back(Definition{Signature::decode(bytes)});
  if (std::size_t(added.signature.device) >= device_count_) {
    throw Error(ErrorKind::kProtocol, "a signature names a device that this session lacks");
  }
  added.operand_arguments = added.signature.operand_arguments();
  added.last_ids.resize(added.operand_arguments.size() + added.signature.outputs.size());
}

Interpreter::Definition& Interpreter::definition(std::uint64_t number) {
  if (number >= definitions_.size()) {
    throw Error(ErrorKind::kProtocol, "signature ", number, " is not defined");
  }
  return definitions_[number];
}

StorageId Interpreter::decode_id(ByteReader& code, StorageId& last) const {
  return ids_are_relative_ ? apply_difference(last, code.get_uint()) : plain_id(code);
}

void Interpreter::decode_operands(Definition& definition, ByteReader& code, bool relative) {
  tensors_.clear();
  call_.outputs.clear();
  call_.results.clear();
  call_.check = nullptr;
  call_.warnings.clear();
  call_.operands.resize(definition.operand_arguments.size());
  for (std::size_t i = 0; i < call_.operands.size(); ++i) {
    const Argument& argument = *definition.operand_arguments[i];
    Operand& operand = call_.operands[i];
    if (argument.kind == ArgumentKind::kTensor) {
      const std::uint64_t tagged =
          relative ? code.get_uint() : code.get_below(2 * kMaxStorages, "storage id");
      const StorageId id =
          relative ? apply_difference(definition.last_ids[i], tagged / 2) : StorageId(tagged / 2);
      View& view = operand.emplace<View>(View{nullptr, tagged % 2 == 1 ? code.get_uint() : 0});
      tensors_.push_back({id, &argument, &view});
    } else if (argument.kind == ArgumentKind::kHostTensor) {
      operand = code.get_raw(argument.layout().extent_bytes());
    } else if (argument.kind == ArgumentKind::kBoolScalar) {
      operand = code.get_below(2, "boolean") != 0;
    } else if (argument.kind == ArgumentKind::kIntScalar) {
      operand = code.get_int();
    } else if (const auto real = code.get_fixed<double>(); argument.kind == ArgumentKind::kReal) {
      operand = real;
    } else {
      operand = std::complex(real, code.get_fixed<double>());
    }
  }
  if (definition.signature.seeded) call_.seed = code.get_fixed<std::uint64_t>();
  ops_.store(ops() + 1, std::memory_order_relaxed);
}

Cause Interpreter::bind_tensors() {
  for (auto& [id, argument, view, storage] : tensors_) {
    storage = &storages_.at(id);
    if (storage->loans.empty()) continue;
    const Layout& layout = argument->layout();
    collectives_.wait_for(*storage, view->offset * info(layout.dtype()).size_bytes,
                          layout.extent_bytes(), argument->flags.access != Access::kRead);
  }
  settle_checks_for_updates();
  for (const TensorOperand& tensor : tensors_) {
    const auto& [id, argument, view, storage] = tensor;
    const Layout& layout = argument->layout();
    if (!layout.fits(view->offset, storage->size_bytes)) {
      throw Error(ErrorKind::kValue, "the view ", layout, " with strides ",
                  format_list(layout.strides()), " at offset ", view->offset,
                  " lies outside its storage of ", storage->size_bytes, " bytes");
    }
    Cause cause = tensor.replaces_all() ? nullptr : failures_.blocks_reading(*storage);
    if (!cause && tensor.is_written()) cause = failures_.blocks_writing(*storage);
    if (cause) return cause;
  }
  for (const auto& [id, argument, view, storage] : tensors_) {
    storages_.provide_memory(*storage);  // Only one that is being cured can lack it.
    if (argument->flags.access != Access::kRead && storage->buffer) {
      filler_.before_change(*storage);
      ++storage->buffer->version;
    }
    const bool empty = argument->layout().extent_bytes() == 0;
    *view = empty ? View{} : View{storage->buffer.get(), view->offset};
  }
  return nullptr;
}

// It also finds the checks that the op goes on to depend on.
void Interpreter::settle_checks_for_updates() {
  depends_on_ = 0;
  if (checks_.empty()) return;
  checks_.make_room();
  const auto find_dependencies = [this] {
    PendingChecks::Set found = 0;
    for (const TensorOperand& tensor : tensors_) {
      if (!tensor.replaces_all()) found |= checks_.blocking(*tensor.storage);
    }
    return found;
  };
  depends_on_ = find_dependencies();
  PendingChecks::Set due = 0;
  for (const TensorOperand& tensor : tensors_) {
    if (tensor.is_written()) due |= checks_.due_before_writing(*tensor.storage, depends_on_);
  }
  if (due == 0) return;
  checks_.settle(due);
  depends_on_ = find_dependencies();
}

void Interpreter::note_updates(const Signature& signature) {
  const PendingChecks::Set own = call_.check ? 1 : 0;
  if (call_.check) depends_on_ = checks_.add(std::move(call_.check), signature, depends_on_);
  for (const TensorOperand& tensor : tensors_) {
    if (!tensor.is_written()) continue;
    Storage& storage = *tensor.storage;
    // If the op's own check fails, the storage has what it had before, which may be no values.
    const PendingChecks::Set holding = storage.written && !storage.poison ? own : 0;
    if (storage.size_bytes > 0) checks_.mark(storage, depends_on_ | (own & ~holding), holding);
    Failures::note_write(storage);
    if (storage.buffer) ++storage.buffer->version;  // The kernel may have looked at it first.
  }
  depends_on_ |= own;
}

Cause Interpreter::invoke(Definition& definition) {
  const Signature& signature = definition.signature;
  const std::uint64_t size_bytes = output_bytes(signature);
  collectives_.make_room(signature.device, size_bytes);
  try {
    if (Cause cause = bind_tensors()) return cause;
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

void Interpreter::skip_updates(const Cause& cause) {
  for (const TensorOperand& tensor : tensors_) {
    if (tensor.storage == nullptr || !tensor.is_written()) continue;
    checks_.settle_all();  // One of those may be the first failure.
    failures_.skip_update(*tensor.storage, cause);
  }
}

void Interpreter::run(Definition& definition, ByteReader& code) {
  const Signature& signature = definition.signature;
  if (!signature.declares_outputs) {
    throw Error(ErrorKind::kProtocol, "a signature without outputs can only be asked");
  }
  decode_operands(definition, code, ids_are_relative_);
  Cause cause;
  if (Cause failure = attempt([&] { cause = invoke(definition); })) cause = std::move(failure);
  if (cause) skip_updates(cause);

  std::size_t next = 0;
  std::size_t role = definition.operand_arguments.size();
  for (const auto& layout : signature.outputs) {
    if (!layout) continue;
    const StorageId id = decode_id(code, definition.last_ids[role++]);
    Storage& storage = create(id, signature.device, layout->extent_bytes());
    storage.poison = cause;
    storage.written = !cause;
    if (cause) continue;
    checks_.mark(storage, depends_on_);
    storages_.give_memory(storage, std::move(call_.outputs.at(next++)));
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
  collectives_.wait_for(storage, offset_bytes, into.size(), /*writes=*/false);
  throw_pending_failure();
  if (storage.poison) throw poisoned_by(storage.poison);
  check_range(storage, offset_bytes, into.size());
  if (!into.empty()) backend_.read(*storage.buffer, offset_bytes, into);
}

std::vector<Result> Interpreter::memory(DeviceId device) {
  if (std::size_t(device) >= device_count_)
    throw Error(ErrorKind::kProtocol, "there is no such device");
  throw_pending_failure();
  return budget_.report(device);
}

std::vector<Result> Interpreter::ask(std::string_view instruction) {
  ByteReader code(instruction);
  Definition& asked = definition(code.get_uint());
  if (asked.signature.declares_outputs) {
    throw Error(ErrorKind::kProtocol, "a signature with outputs can't be asked");
  }
  decode_operands(asked, code, /*relative=*/false);
  const DeviceId device = asked.signature.device;
  outputs_.resize(code.get_below(code.remaining(), "id count"));
  for (Storage*& storage : outputs_) {
    storage = &create(plain_id(code), device, 0);
    --storage->born_at;  // It is older than the next instruction.
  }

  throw_pending_failure();
  if (const Cause cause = invoke(asked)) {
    throw_pending_failure();  // Of a collective that it has waited for.
    throw poisoned_by(cause);
  }
  std::vector<std::unique_ptr<Buffer>> buffers = std::move(call_.outputs);
  if (buffers.size() > outputs_.size()) {
    throw Error(ErrorKind::kUnsupported, asked.signature.describe(), " returned ", buffers.size(),
                " tensors, more than the client made room for; run it on the CPU");
  }
  std::size_t next = 0;
  for (const Result& result : call_.results) {
    const auto* const layout = std::get_if<Layout>(&result);
    if (layout == nullptr) continue;
    storages_.quota().claim(device, layout->extent_bytes());
    Storage& storage = *outputs_[next];
    storage.size_bytes = layout->extent_bytes();
    storage.written = true;
    storages_.give_memory(storage, std::move(buffers.at(next++)));
  }
  return std::move(call_.results);
}

}  // namespace teletensor::server
