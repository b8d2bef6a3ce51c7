// The Interpreter carries out a session's batches on a backend, in order. Everything that a client
// sent is checked here before a backend sees it. An op's failure is kept for the next wait; the
// waits throw it. An error that ends the session is thrown at once, and the interpreter must not be
// used after one. It is used by one thread at a time, except where it says otherwise.
#pragma once

#include "server/worker/programs.h"
#include "server/worker/store_files.h"
#include "server/worker/timings.h"

namespace teletensor::server {

class Interpreter {
 public:
  // What a batch's receipt tells of the session, as the schema describes it.
  struct Status {
    std::uint64_t settled = 0;
    std::vector<Incident> incidents;
    std::vector<std::string> warnings;
  };

  // What it needs of the rest of the server.
  struct Hooks {
    Collectives::Settle settle;
    MemoryBudget::AskForRoom ask_for_room;
    std::function<void(const Descriptor&)> start_keeper;
  };

  struct Code {
    std::string_view instructions;
    std::string_view data;
  };

  // The cache may be null.
  Interpreter(Backend& backend, const Quota& quota, CacheFile* cache, Cluster& cluster,
              Hooks hooks);

  // If it is paused in a replay, it returns what is left, which must be executed next.
  std::optional<Code> execute(Code code, bool data_is_cached = false);

  // The waits.
  void synchronize();
  void read(StorageId id, std::uint64_t offset_bytes, std::span<char> into);
  std::vector<Result> ask(std::string_view bytes);
  std::vector<Result> memory(DeviceId device);
  std::string store(std::string_view request);

  // Comes after each batch, and its wait.
  Status take_status();
  // Passes once the devices have finished the work so far. It may be null if they have.
  std::unique_ptr<Fence> fence() { return backend_.fence_all(); }

  // As the instruction `trim`, for a session that is idle.
  void trim_memory();

  // Waits for the devices, and returns the first failure that no client has recovered from, or
  // null.
  Cause come_to_rest();

  // Any thread may call these.
  void set_paused(bool is_paused) { wants_pause_ = is_paused; }
  bool is_paused() const { return wants_pause_; }
  bool has_peers() const { return collectives_.has_peers(); }
  std::uint64_t passes() const { return programs_.passes(); }
  std::uint64_t ops() const { return runner_.ops(); }
  bool is_caching() const { return !filler_.is_idle(); }

 private:
  friend class ParkedState;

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
  std::atomic<bool> wants_pause_ = false;
  Programs programs_{parts_, runner_, wants_pause_};
  StoreFiles files_;
  Timings timings_{backend_};
  bool data_is_cached_ = false;
  std::uint64_t code_bytes_ = 0;  // Of all the batches so far.
};

}  // namespace teletensor::server
