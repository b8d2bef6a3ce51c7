// The rules for failed ops, as `Receipt.failure` in the schema gives them. An incident lasts from
// an op's failure until a wait of the same lane reports it. Storages note the number of an incident
// rather than being listed here, so ending one touches none of them.
#pragma once

#include <map>
#include <optional>

#include "server/worker/storage_table.h"

namespace teletensor::server {

class Failures {
 public:
  // The calls that follow are on behalf of that lane.
  void enter_lane(std::uint64_t lane);
  std::uint64_t lane() const { return lane_; }

  // Starts an incident, unless one is under way.
  Cause fail(const Error& error);

  void note_birth(Storage& storage) const { storage.born_in_incident = current_; }

  // Why an op that depends on the storage's values must be skipped, or null.
  Cause blocks_reading(Storage& storage) {
    return storage.poison || open_.empty() ? storage.poison : take_over_hold(storage);
  }

  // Why even an op that overwrites all of the storage must be skipped, or null.
  Cause blocks_writing(const Storage& storage) const {
    if (current_ == 0 || !storage.written || storage.born_in_incident == current_) return nullptr;
    const Cause& cause = open_.at(current_).cause;
    return cause->kind() == ErrorKind::kOutOfMemory ? cause : nullptr;
  }

  void skip_update(Storage& storage, const Cause& cause);

  // For a storage that an op has updated, or all of which it has overwritten.
  static void note_write(Storage& storage) {
    storage.written = true;
    storage.poison = nullptr;
    storage.held_in_incident = 0;
  }

  // Ends the incident, if there is one, and returns what to tell the client.
  std::optional<Error> report();

 private:
  struct Incident {
    std::uint64_t lane = 0;
    Cause cause;
    std::uint64_t skipped_updates = 0;
  };

  Incident& begin(const Cause& cause);
  Cause take_over_hold(Storage& storage);

  std::map<std::uint64_t, Incident> open_;  // By number, from 1.
  std::uint64_t last_number_ = 0;
  std::uint64_t lane_ = 0;
  std::uint64_t current_ = 0;  // That lane's incident, or 0.
};

// The error, with the op and its arguments.
Error in_op(const Error& error, const Signature& signature);

// What a caller is told when it waits for the values of a poisoned storage.
Error poisoned_by(const Cause& cause);

}  // namespace teletensor::server
