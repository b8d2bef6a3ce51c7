// The rules for failed ops, as `Receipt.failure` in the schema gives them. An incident lasts from
// an op's failure until a wait reports it. Storages note the number of an incident rather than
// being listed here, so ending one touches none of them.
#pragma once

#include <optional>

#include "server/worker/storage_table.h"

namespace teletensor::server {

class Failures {
 public:
  // Starts an incident, unless one is under way.
  Cause fail(const Error& error);

  void note_birth(Storage& storage) const { storage.born_in_incident = cause_ ? incident_ : 0; }

  // Why an op that depends on the storage's values must be skipped, or null.
  Cause blocks_reading(const Storage& storage) const {
    if (storage.poison) return storage.poison;
    return storage.held_in_incident == incident_ ? cause_ : nullptr;
  }

  // Why even an op that overwrites all of the storage must be skipped, or null.
  Cause blocks_writing(const Storage& storage) const {
    const bool protect = cause_ && cause_->kind() == ErrorKind::kOutOfMemory && storage.written &&
                         storage.born_in_incident != incident_;
    return protect ? cause_ : nullptr;
  }

  void skip_update(Storage& storage, const Cause& cause);

  // Ends the incident, if there is one, and returns what to tell the client.
  std::optional<Error> report();

 private:
  void begin(const Cause& cause);

  Cause cause_;
  std::uint64_t incident_ = 0;
  std::uint64_t skipped_updates_ = 0;
};

// What a caller is told when it waits for the values of a poisoned storage.
Error poisoned_by(const Cause& cause);

}  // namespace teletensor::server
