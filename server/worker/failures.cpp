#include "server/worker/failures.h"

#include <utility>

namespace teletensor::server {
namespace {

constexpr std::size_t kMaxIncidents = 1024;

}  // namespace

void Failures::enter_lane(std::uint64_t lane) {
  lane_ = lane;
  current_ = 0;
  for (const auto& [number, incident] : open_) {
    if (incident.lane == lane) current_ = number;
  }
}

Cause Failures::fail(const Error& error) {
  Cause cause = std::make_shared<Error>(error);
  begin(cause);
  return cause;
}

Failures::Incident& Failures::begin(const Cause& cause) {
  if (current_ != 0) return open_.at(current_);
  if (open_.size() == kMaxIncidents) open_.erase(open_.begin());
  current_ = ++last_number_;
  return open_[current_] = {lane_, cause};
}

// The lane that it was held for may never wait again, so the hold passes to this one.
Cause Failures::take_over_hold(Storage& storage) {
  const auto holder = open_.find(storage.held_in_incident);
  if (holder == open_.end()) return nullptr;
  Cause cause = holder->second.cause;
  begin(cause);
  storage.held_in_incident = current_;
  return cause;
}

void Failures::skip_update(Storage& storage, const Cause& cause) {
  if (storage.size_bytes == 0 || storage.poison) return;
  if (!storage.written) {
    storage.poison = cause;
    return;
  }
  // Poison from an incident that was reported long ago must not lose an update silently.
  Incident& incident = begin(cause);
  if (std::exchange(storage.held_in_incident, current_) != current_) ++incident.skipped_updates;
}

std::optional<Error> Failures::report() {
  if (current_ == 0) return std::nullopt;
  const Incident over = std::move(open_.extract(std::exchange(current_, 0)).mapped());
  if (over.skipped_updates == 0) return *over.cause;
  return Error(over.cause->kind(), over.cause->what(), "\nUpdates to ", over.skipped_updates,
               over.skipped_updates == 1 ? " tensor were skipped; it keeps its"
                                         : " tensors were skipped; they keep their",
               " earlier values.");
}

Error in_op(const Error& error, const Signature& signature) {
  return Error(error.kind(), error.what(), "\nin ", signature.describe());
}

Error poisoned_by(const Cause& cause) {
  return Error(cause->kind(),
               "this tensor has no values, because of an earlier error: ", cause->what());
}

}  // namespace teletensor::server
