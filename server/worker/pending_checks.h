// This keeps the ops whose values, such as their indices, the device has not checked yet. Waiting
// for each verdict would drain the device's queue, so the executor goes on as if they were good,
// and notes which storages depend on which checks. A check is settled only when something can't be
// undone without it: an update to values that a failure would have left alone, a collective, or a
// client's wait. A failure then has just the effects that it would have had at once. It is used by
// the executor's thread.
#pragma once

#include <deque>

#include "server/worker/failures.h"

namespace teletensor::server {

class PendingChecks {
 public:
  // Some of the checks. Bit 0 is the latest, so a set is good only until the next `add`.
  using Set = std::uint64_t;

  PendingChecks(StorageTable& storages, Failures& failures)
      : storages_(storages), failures_(failures) {}

  bool empty() const { return pending_.empty(); }

  // Those whose failure would skip an op that reads the storage.
  Set blocking(const Storage& storage) const;
  // Those to settle before an op that depends on `inputs` may write to the storage.
  Set due_before_writing(const Storage& storage, Set inputs) const;
  // The same for an upload or a collective, which leave no dependencies behind.
  Set due_before_changing(const Storage& storage) const {
    return blocking(storage) | due_before_writing(storage, 0);
  }

  // The position of the oldest one's op, or else that of the next instruction.
  std::uint64_t first_position() const {
    return empty() ? failures_.position() : pending_.front().position;
  }

  // Waits for those checks and all earlier ones, and applies their failures. It throws only what
  // ends the session.
  void settle(Set checks);
  void settle_all() { settle(~Set{0}); }

  // Comes before each op, and leaves room for one `add`.
  void make_room();
  // Adds the check of an op that depends on `inputs`, and returns that set as it now reads. The
  // op's own check is then bit 0. The signature must last until the check is settled.
  Set add(Check check, const Signature& signature, Set inputs);
  void mark(Storage& storage, Set poisoning, Set holding = 0) const {
    storage.checks = {latest_, poisoning, holding};
  }

 private:
  struct Pending {
    Check check;
    const Signature* signature;
    std::uint64_t thread;
    std::uint64_t position;
    Dependencies inputs;
  };

  Set unsettled(Set checks, std::uint64_t as_of) const;
  void settle_oldest();
  void fail(std::uint64_t number, const Pending& failed, const Error& error);

  StorageTable& storages_;
  Failures& failures_;
  std::deque<Pending> pending_;
  std::uint64_t latest_ = 0;
};

}  // namespace teletensor::server
