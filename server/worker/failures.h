// This applies the rules for failed ops, as `Receipt.failure` in the schema gives them. An incident
// lasts from an op's failure until the client's program has been told of it. Storages note the
// number of an incident rather than being listed here, so ending one touches none of them.
#pragma once

#include <map>
#include <optional>

#include "server/worker/storage_table.h"

namespace teletensor::server {

struct Incident {
  std::uint64_t number = 0;
  std::uint64_t thread = 0;
  std::uint64_t position = 0;
  Cause cause;
  std::uint64_t skipped_updates = 0;
};

// What a wait throws in place of being carried out, when something before it has failed.
struct EarlierFailure : Error {
  explicit EarlierFailure(const Error& error, std::uint64_t cause_number = 0, bool is_open = false)
      : Error(error), cause(cause_number), is_incident(is_open) {}

  std::uint64_t cause;
  bool is_incident;
};

class Failures {
 public:
  // The calls that follow are on behalf of that thread, and of the instruction at that position.
  void enter_thread(std::uint64_t thread);
  std::uint64_t thread() const { return thread_; }
  void move_to(std::uint64_t position) { position_ = position; }
  std::uint64_t position() const { return position_; }

  Cause new_cause(const Error& error);
  // Starts an incident, unless one is under way.
  Cause fail(const Error& error);

  // Why an op that depends on the storage's values must be skipped, or null.
  Cause blocks_reading(Storage& storage) {
    return open_.empty() ? storage.poison : take_on_incident(storage);
  }

  // Why even an op that overwrites all of the storage must be skipped, or null.
  Cause blocks_writing(const Storage& storage) const {
    if (current_ == 0 || !storage.written) return nullptr;
    const Incident& incident = open_.at(current_);
    return storage.born_at < incident.position ? incident.cause : nullptr;
  }

  void skip_update(Storage& storage, const Cause& cause);

  // For a storage that an op has updated, or all of which it has overwritten.
  static void note_write(Storage& storage) {
    storage.written = true;
    storage.poison = nullptr;
    storage.held_in_incident = 0;
  }

  // The cause of the current thread's incident, or null.
  Cause current_cause() const { return current_ != 0 ? open_.at(current_).cause : nullptr; }
  // That of the oldest which is still open in any thread, or null.
  Cause first_cause() const { return open_.empty() ? nullptr : open_.begin()->second.cause; }

  // For a wait. Throws what its thread has to be told, if there is anything.
  void report();

  // The instructions of these names.
  void hold() { holds_ = true; }
  void recover(std::uint64_t number);

  // Those that have begun since the last call and are still open, once the client holds incidents.
  std::vector<Incident> take_new_incidents();

 private:
  friend class ParkedState;

  Incident& begin(const Cause& cause);
  Cause take_on_incident(Storage& storage);

  std::map<std::uint64_t, Incident> open_;  // By number, from 1.
  // By thread: incidents that another thread has ended, and that this one has yet to hear of.
  std::map<std::uint64_t, Error> untold_;
  std::uint64_t last_number_ = 0;
  std::uint64_t last_taken_ = 0;
  std::uint64_t last_cause_ = 0;
  std::uint64_t position_ = 1;
  std::uint64_t thread_ = 0;
  std::uint64_t current_ = 0;  // That thread's incident, or 0.
  bool holds_ = false;
};

// The error, with the op and its arguments.
Error in_op(const Error& error, const Signature& signature);

// What a caller is told when it waits for the values of a poisoned storage.
EarlierFailure poisoned_by(const Cause& cause);

}  // namespace teletensor::server
