// Carries out a session's batches on a backend, in order. Everything that a client sent is checked
// here before a backend sees it. An op's failure is kept for the next wait; the waits throw it. An
// error that ends the session is thrown at once, and the interpreter must not be used after one.
// Used by one thread at a time, except `ops` and `is_caching`.
#pragma once

#include <atomic>
#include <deque>

#include "server/cache/filler.h"
#include "server/worker/collectives.h"
#include "server/worker/memory_budget.h"
#include "shared/ops/bytes.h"

namespace teletensor::server {

// The client has broken the protocol, or the backend has lost a device.
inline bool ends_session(const Error& error) {
  return error.kind() == ErrorKind::kProtocol || error.kind() == ErrorKind::kSessionEnded;
}

class Interpreter {
 public:
  // What a batch's receipt tells of the session, as the schema describes it.
  struct Status {
    std::uint64_t settled = 0;
    std::vector<Incident> incidents;
    std::vector<std::string> warnings;
  };

  // The cache may be null.
  Interpreter(Backend& backend, const Quota& quota, CacheFile* cache, Cluster& cluster,
              Collectives::Settle settle);

  void execute(std::string_view code, std::string_view data, bool data_is_cached = false);

  // The waits.
  void synchronize();
  void read(StorageId id, std::uint64_t offset_bytes, std::span<char> into);
  std::vector<Result> ask(std::string_view instruction);
  std::vector<Result> memory(DeviceId device);

  // Comes after each batch, and its wait.
  Status take_status();
  // Passes once the devices have finished the work so far. It may be null if they have.
  std::unique_ptr<Fence> fence() { return backend_.fence_all(); }

  // As the instruction `trim`, for a session that is idle.
  void trim_memory() { budget_.trim(); }

  std::uint64_t ops() const { return ops_.load(std::memory_order_relaxed); }
  bool is_caching() const { return !filler_.is_idle(); }

 private:
  struct Definition {
    Signature signature;
    std::vector<const Argument*> operand_arguments;
    std::unique_ptr<Kernel> kernel;   // Prepared on first use.
    std::vector<StorageId> last_ids;  // Of its operands and then its outputs.
  };

  struct TensorOperand {
    StorageId id{};
    const Argument* argument = nullptr;
    View* view = nullptr;
    Storage* storage = nullptr;  // Null until it is found.

    bool is_written() const { return argument->flags.access != Access::kRead; }
    bool replaces_all() const;
  };

  void step(std::uint64_t opcode, ByteReader& code, ByteReader& data);
  void allocate(StorageId id, DeviceId device, std::uint64_t size_bytes);
  void write(StorageId id, std::uint64_t offset_bytes, std::string_view bytes);
  void revive(Storage& storage);
  void define(std::string_view bytes);
  void run(Definition& definition, ByteReader& code);

  Definition& definition(std::uint64_t number);
  StorageId decode_id(ByteReader& code, StorageId& last) const;
  void decode_operands(Definition& definition, ByteReader& code, bool relative);
  // Checks the decoded call and runs it. If poison stops it, returns the cause.
  Cause invoke(Definition& definition);
  Cause bind_tensors();
  void settle_checks_for_updates();
  void note_updates(const Signature& signature);
  void keep_warnings(const Signature& signature);
  void skip_updates(const Cause& cause);
  Storage& create(StorageId id, DeviceId device, std::uint64_t size_bytes);
  // Once no collective is using any of it, and no unsettled check bears on it.
  Storage& exclusive(StorageId id);
  void throw_pending_failure();

  // Runs the action. A failure starts an incident, and is returned.
  template <class Action>
  Cause attempt(const Action& action);

  Backend& backend_;
  std::size_t device_count_;
  StorageTable storages_;
  Failures failures_;
  PendingChecks checks_{storages_, failures_};
  MemoryBudget budget_;
  Collectives collectives_;
  CacheFiller filler_;
  bool data_is_cached_ = false;
  std::uint64_t code_bytes_ = 0;  // Of all the batches so far.
  std::vector<std::string> warnings_;
  std::deque<Definition> definitions_;
  std::size_t definition_bytes_ = 0;
  bool ids_are_relative_ = false;
  StorageId last_allocated_{};
  StorageId last_freed_{};
  std::atomic<std::uint64_t> ops_ = 0;

  // The call in hand, kept for their capacity.
  Call call_;
  std::vector<TensorOperand> tensors_;
  std::vector<Storage*> outputs_;
  PendingChecks::Set depends_on_ = 0;
};

}  // namespace teletensor::server
