#include "server/worker/failures.h"

#include <utility>

namespace teletensor::server {

Cause Failures::fail(const Error& error) {
  Cause cause = std::make_shared<Error>(error);
  begin(cause);
  return cause;
}

void Failures::begin(const Cause& cause) {
  if (cause_) return;
  cause_ = cause;
  ++incident_;
  skipped_updates_ = 0;
}

void Failures::skip_update(Storage& storage, const Cause& cause) {
  if (storage.size_bytes == 0 || storage.poison) return;
  if (!storage.written) {
    storage.poison = cause;
    return;
  }
  // Poison from an incident that was reported long ago must not lose an update silently.
  begin(cause);
  if (std::exchange(storage.held_in_incident, incident_) != incident_) ++skipped_updates_;
}

std::optional<Error> Failures::report() {
  if (!cause_) return std::nullopt;
  const Cause cause = std::exchange(cause_, nullptr);
  if (skipped_updates_ == 0) return *cause;
  return Error(cause->kind(), cause->what(), "\nUpdates to ", skipped_updates_,
               skipped_updates_ == 1 ? " tensor were skipped; it keeps its"
                                     : " tensors were skipped; they keep their",
               " earlier values.");
}

Error poisoned_by(const Cause& cause) {
  return Error(cause->kind(),
               "this tensor has no values, because of an earlier error: ", cause->what());
}

}  // namespace teletensor::server
