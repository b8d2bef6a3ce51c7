// The OpRunner runs one op at a time by the session's rules, for the interpreter and for programs.
// It takes a lease on the op's tensors, claims memory, calls the kernel, and notes what a failure
// or a pending check does to each storage. It is used by the executor's thread, except `ops`.
#pragma once

#include <atomic>

#include "server/worker/collectives.h"
#include "server/worker/decoder.h"
#include "server/worker/memory_budget.h"

namespace teletensor::server {

// The client has broken the protocol, or the backend has lost a device.
inline bool ends_session(const Error& error) {
  return error.kind() == ErrorKind::kProtocol || error.kind() == ErrorKind::kSessionEnded;
}

// The bytes of a storage that a tensor argument at that offset, in elements, uses.
StorageUse use_of(Storage* storage, const Argument& argument, std::uint64_t offset);

// The parts of a session that running ops needs.
struct Machinery {
  Backend& backend;
  StorageTable& storages;
  Failures& failures;
  PendingChecks& checks;
  MemoryBudget& budget;
  Collectives& collectives;
  StorageAccess& access;
};

class OpRunner {
 public:
  // Where a program's ops find their storages. Other ops have none, and use the session's table.
  using Slots = std::span<Storage* const>;

  explicit OpRunner(const Machinery& parts) : parts_(parts) {}

  // Runs the action. A failure starts an incident, and is returned.
  template <class Action>
  Cause attempt(const Action& action) {
    try {
      action();
      return nullptr;
    } catch (const std::exception&) {
      return fail();
    }
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature);

  // Runs the op's kernel, and throws its failure. If an earlier failure stops it, that is returned.
  // An output whose slot has a storage already counts as overwritten.
  Cause invoke(const OpCall& op, std::uint64_t seed, Slots slots = {});
  // The same, but its own failure is returned too, and its skipped updates are noted.
  Cause run(const OpCall& op, std::uint64_t seed, Slots slots = {});
  // After `run`, with what that returned, each output goes to a new storage or an overwritten one.
  void fill_new(Storage& storage, std::size_t output, const Cause& cause);
  void fill_overwritten(Storage& storage, std::size_t output, const Cause& cause);
  Call& last_call() { return call_; }

  // For recorded work that stands for several ops. If the first grants a lease, the work runs, and
  // the second then gets what `attempt` returned for it.
  bool lease_for_recording(std::span<const StorageUse> uses);
  void finish_recording(std::size_t ops, const Cause& cause);
  void fill_new(Storage& storage, std::unique_ptr<Buffer> buffer, const Cause& cause);

  // Gives a new storage its memory, or else poisons it.
  void allocate(Storage& storage);

  std::uint64_t ops() const { return ops_.load(std::memory_order_relaxed); }
  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }

 private:
  Cause fail();
  void run_kernel(Kernel& kernel, DeviceId device, std::uint64_t size_bytes);
  Cause bind_tensors(const OpCall& op, Slots slots);
  void note_updates(PendingChecks::Set own_check);
  void keep_warnings(const Signature& signature);

  Machinery parts_;
  std::vector<std::string> warnings_;
  std::atomic<std::uint64_t> ops_ = 0;

  // These are of the op in hand, and are kept for their capacity.
  Call call_;
  std::vector<StorageUse> uses_;
  PendingChecks::Set depends_on_ = 0;
};

}  // namespace teletensor::server
