#include "server/worker/failures.h"

#include <algorithm>
#include <utility>

namespace teletensor::server {
namespace {

constexpr std::size_t kMaxIncidents = 1024;

Error describe(const Incident& incident) {
  const Error& cause = *incident.cause;
  const std::uint64_t skipped = incident.skipped_updates;
  if (skipped == 0) return cause;
  return Error(cause.kind(), cause.what(), "\nUpdates to ", skipped,
               skipped == 1 ? " tensor were skipped; it keeps its"
                            : " tensors were skipped; they keep their",
               " earlier values.");
}

}  // namespace

void Failures::enter_thread(std::uint64_t thread) {
  thread_ = thread;
  current_ = 0;
  for (const auto& [number, incident] : open_) {
    if (incident.thread == thread) current_ = number;
  }
}

Cause Failures::new_cause(const Error& error) {
  return std::make_shared<NumberedError>(error, ++last_cause_);
}

Cause Failures::fail(const Error& error) {
  Cause cause = new_cause(error);
  begin(cause);
  return cause;
}

Incident& Failures::begin(const Cause& cause) {
  if (current_ != 0) return open_.at(current_);
  if (open_.size() == kMaxIncidents) open_.erase(open_.begin());
  current_ = ++last_number_;
  return open_[current_] = {current_, thread_, position_, cause};
}

// The thread that the storage was held for may never wait again, so the hold passes to this one.
Cause Failures::take_on_incident(Storage& storage) {
  if (storage.poison) {
    const auto has_poisoned = [&](const auto& open) { return open.second.cause == storage.poison; };
    if (current_ == 0 && std::ranges::any_of(open_, has_poisoned)) begin(storage.poison);
    return storage.poison;
  }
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

void Failures::report() {
  if (const auto untold = untold_.extract(thread_)) throw Error(untold.mapped());
  if (current_ == 0) return;
  const Incident incident = open_.at(current_);
  if (!holds_) recover(current_);
  throw EarlierFailure(describe(incident), incident.cause->number, /*is_open=*/holds_);
}

void Failures::recover(std::uint64_t number) {
  const auto ended = open_.extract(number);
  if (!ended) return;
  if (current_ == number) current_ = 0;
  const Incident& incident = ended.mapped();
  if (incident.thread == thread_ || incident.skipped_updates == 0) return;
  if (untold_.size() == kMaxIncidents) untold_.erase(untold_.begin());
  untold_.try_emplace(incident.thread, describe(incident));
}

std::vector<Incident> Failures::take_new_incidents() {
  std::vector<Incident> incidents;
  const std::uint64_t known = std::exchange(last_taken_, last_number_);
  for (auto open = open_.upper_bound(known); holds_ && open != open_.end(); ++open)
    incidents.push_back(open->second);
  return incidents;
}

Error in_op(const Error& error, const Signature& signature) {
  return Error(error.kind(), error.what(), "\nin ", signature.describe());
}

EarlierFailure poisoned_by(const Cause& cause) {
  return EarlierFailure(
      Error(cause->kind(),
            "this tensor has no values, because of an earlier error: ", cause->what()),
      cause->number);
}

}  // namespace teletensor::server
