// The Interpreter carries out a session's batches on a backend, in order. Everything that a client
// sent is checked here before a backend sees it. An op's failure is kept for the next wait; the
// waits throw it. An error that ends the session is thrown at once, and the interpreter must not be
// used after one. Used by one thread at a time, except `ops` and `is_caching`.
#pragma once

#include "server/worker/programs.h"

namespace teletensor::server {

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
  std::vector<Result> ask(std::string_view bytes);
  std::vector<Result> memory(DeviceId device);

  // Comes after each batch, and its wait.
  Status take_status();
  // Passes once the devices have finished the work so far. It may be null if they have.
  std::unique_ptr<Fence> fence() { return backend_.fence_all(); }

  // As the instruction `trim`, for a session that is idle.
  void trim_memory();

  std::uint64_t ops() const { return runner_.ops(); }
  bool is_caching() const { return !filler_.is_idle(); }

 private:
  // There is one of these for each instruction.
  template <class Instruction>
  void run(const Instruction& decoded);
  void run(const OpCall& op);

  Storage& create(StorageId id, DeviceId device, std::uint64_t size_bytes);
  void throw_pending_failure();

  Backend& backend_;
  std::size_t device_count_;
  Decoder decoder_{device_count_};
  StorageTable storages_;
  Failures failures_;
  PendingChecks checks_{storages_, failures_};
  MemoryBudget budget_;
  Collectives collectives_;
  CacheFiller filler_;
  StorageAccess access_{storages_, failures_, checks_, filler_, collectives_};
  Machinery parts_{backend_, storages_, failures_, checks_, budget_, collectives_, access_};
  OpRunner runner_{parts_};
  Programs programs_{parts_, runner_};
  bool data_is_cached_ = false;
  std::uint64_t code_bytes_ = 0;  // Of all the batches so far.
};

}  // namespace teletensor::server
