#include "server/worker/op_runner.h"

#include <limits>

#include "server/worker/rows_kernel.h"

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

}  // namespace

StorageUse use_of(Storage* storage, const Argument& argument, std::uint64_t offset) {
  const Layout& layout = argument.layout();
  const Access access = argument.flags.access;
  StorageUse use{storage, 0, layout.extent_bytes(),
                 access == Access::kOverwrite && !layout.dense() ? Access::kUpdate : access};
  if (use.size_bytes > 0 &&
      __builtin_mul_overflow(offset, info(layout.dtype()).size_bytes, &use.offset_bytes))
    use.offset_bytes = UINT64_MAX;  // That lies outside any storage.
  return use;
}

Cause OpRunner::fail() {
  const Error error = current_error();
  if (ends_session(error)) throw;
  parts_.checks.settle_all();  // One of those may be the first failure.
  return parts_.failures.fail(error);
}

void OpRunner::allocate(Storage& storage) {
  parts_.collectives.make_room(storage.device, storage.size_bytes);
  storage.poison = attempt([&] {
    parts_.budget.with_room(
        storage.device, storage.size_bytes, /*can_repeat=*/[] { return true; },
        [&] { parts_.storages.provide_memory(storage); });
  });
}

std::unique_ptr<Kernel> OpRunner::prepare(const Signature& signature) {
  return signature.op == kRowsOp ? prepare_rows(signature, parts_.backend, uses_)
                                 : parts_.backend.prepare(signature);
}

// A kernel that has run out of memory may have made some of its updates.
void OpRunner::run_kernel(Kernel& kernel, DeviceId device, std::uint64_t size_bytes) {
  parts_.budget.with_room(
      device, size_bytes, [this] { return std::ranges::none_of(uses_, &StorageUse::writes); },
      [&] {
        call_.outputs.clear();
        call_.results.clear();
        call_.check = nullptr;
        kernel.run(call_);
      });
}

// Gives the call its operands, each view with its buffer.
Cause OpRunner::bind_tensors(const OpCall& op, Slots slots) {
  for (const auto& [id, operand] : op.tensors) {
    uses_.push_back(use_of(slots.empty() ? &parts_.storages.at(id) : slots[std::size_t(id)],
                           *op.definition->operand_arguments[operand],
                           std::get<View>(op.operands[operand]).offset));
  }
  for (std::size_t i = 0; i < op.outputs.size() && !slots.empty(); ++i) {
    if (Storage* const overwritten = slots[std::size_t(op.outputs[i])])
      uses_.push_back({.storage = overwritten, .access = Access::kOverwrite});
  }
  Lease lease = parts_.access.acquire(uses_, Purpose::kOp);
  if (lease.refusal) return std::move(lease.refusal);
  depends_on_ = lease.depends_on;
  call_.operands = op.operands;
  for (std::size_t i = 0; i < op.tensors.size(); ++i) {
    View& view = std::get<View>(call_.operands[op.tensors[i].operand]);
    view = uses_[i].size_bytes == 0 ? View{} : View{uses_[i].storage->buffer.get(), view.offset};
  }
  return nullptr;
}

void OpRunner::note_updates(PendingChecks::Set own_check) {
  for (const StorageUse& use : uses_) {
    if (!use.writes()) continue;
    Storage& storage = *use.storage;
    // If the op's own check fails, the storage has what it had before, which may be no values.
    const PendingChecks::Set holding = storage.written && !storage.poison ? own_check : 0;
    if (storage.size_bytes > 0)
      parts_.checks.mark(storage, depends_on_ | (own_check & ~holding), holding);
    Failures::note_write(storage);
    if (storage.buffer) ++storage.buffer->version;  // The kernel may have looked at it first.
  }
  depends_on_ |= own_check;
}

Cause OpRunner::invoke(const OpCall& op, std::uint64_t seed, Slots slots) {
  ops_.store(ops() + 1, std::memory_order_relaxed);
  uses_.clear();
  call_.seed = seed;
  call_.warnings.clear();
  call_.can_be_recorded = false;
  Definition& definition = *op.definition;
  const Signature& signature = definition.signature;
  const std::uint64_t size_bytes = output_bytes(signature);
  parts_.collectives.make_room(signature.device, size_bytes);
  try {
    if (Cause cause = bind_tensors(op, slots)) return cause;
    if (!definition.kernel) definition.kernel = prepare(signature);
    call_.takes_check = signature.declares_outputs;
    run_kernel(*definition.kernel, signature.device, size_bytes);
  } catch (const std::exception&) {
    call_.outputs.clear();
    parts_.storages.quota().account(signature.device, 0);
    const Error error = current_error();
    if (error.kind() == ErrorKind::kSessionEnded) throw;  // The op only happened to notice.
    throw in_op(error, signature);
  }
  const bool has_check = call_.check != nullptr;
  if (has_check) depends_on_ = parts_.checks.add(std::move(call_.check), signature, depends_on_);
  note_updates(has_check ? 1 : 0);
  keep_warnings(signature);
  return nullptr;
}

void OpRunner::keep_warnings(const Signature& signature) {
  for (const std::string& warning : call_.warnings) {
    std::string text = concat(warning, " (in ", signature.op, ", on the server)");
    text.resize(std::min(text.size(), kMaxWarningBytes));
    if (warnings_.size() < kMaxWarnings && std::ranges::count(warnings_, text) == 0)
      warnings_.push_back(std::move(text));
  }
}

Cause OpRunner::run(const OpCall& op, std::uint64_t seed, Slots slots) {
  Cause cause;
  if (Cause failure = attempt([&] { cause = invoke(op, seed, slots); })) cause = std::move(failure);
  if (cause) parts_.access.skip(uses_, cause);
  return cause;
}

void OpRunner::fill_new(Storage& storage, std::size_t output, const Cause& cause) {
  fill_new(storage, cause ? nullptr : std::move(call_.outputs.at(output)), cause);
}

void OpRunner::fill_new(Storage& storage, std::unique_ptr<Buffer> buffer, const Cause& cause) {
  storage.poison = cause;
  storage.written = !cause;
  if (cause) return;
  parts_.checks.mark(storage, depends_on_);
  parts_.storages.give_memory(storage, std::move(buffer));
}

// The old values are gone, so the op's own check can only poison it.
void OpRunner::fill_overwritten(Storage& storage, std::size_t output, const Cause& cause) {
  if (cause) return;
  parts_.checks.mark(storage, depends_on_);
  parts_.access.replace_memory(storage, std::move(call_.outputs.at(output)));
}

bool OpRunner::lease_for_recording(std::span<const StorageUse> uses) {
  uses_.assign(uses.begin(), uses.end());
  try {
    const Lease lease = parts_.access.acquire(uses_, Purpose::kOp);
    depends_on_ = lease.depends_on;
    return !lease.refusal;
  } catch (const std::exception&) {
    if (ends_session(current_error())) throw;
    return false;  // The op that is at fault will say so.
  }
}

void OpRunner::finish_recording(std::size_t ops, const Cause& cause) {
  ops_.store(this->ops() + ops, std::memory_order_relaxed);
  cause ? parts_.access.skip(uses_, cause) : note_updates(0);
}

}  // namespace teletensor::server
