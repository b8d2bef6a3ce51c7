// These are the supervisor's rules for when a session is parked, and when it is woken.

#include <spdlog/spdlog.h>

#include <algorithm>

#include "server/supervisor/sessions.h"
#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Parting = WorkerProcess::Parting;
using wire::Urgency;

constexpr auto kWatchInterval = 5ms;
constexpr auto kTendInterval = 1s;
// Before a session that could not be parked is asked again.
constexpr std::chrono::seconds kRetryTime = 1min;
constexpr std::chrono::seconds kOutcomeTime = 30 * 24h;
constexpr const char* kCrashed =
    "the server crashed or was killed while it ran; go on from what it had saved";

std::string describe_progress(const WorkerProcess::Activity& activity) {
  if (!activity.is_detached || activity.replays == 0) return "";
  return concat(activity.replays_done, " of ", activity.replays, " replays");
}

std::string state_of(const SessionRecord& record) {
  if (record.is_waking) return "waking";
  if (record.worker->activity().is_detached) return "detached";
  return record.worker->is_connected() ? "connected" : "disconnected";
}

SessionView view_of(const ParkedRecord& record) {
  const std::string failure = record.outcome.value_or(record.trouble);
  const char* const state = record.outcome ? "finished" : "parked";
  return {.id = record.id,
          .user = record.user,
          .peer = record.peer,
          .age = std::chrono::seconds(
              std::max<std::int64_t>(seconds_since_1970() - record.started_at, 0)),
          .disk_bytes = record.size_bytes,
          .state = failure.empty() ? state : "failed",
          .progress = concat(record.progress,
                             record.progress.empty() || failure.empty() ? "" : "; ", failure)};
}

}  // namespace

std::vector<SessionView> Sessions::views() const {
  std::vector<SessionView> views;
  for (const SessionRecord* const record : all()) {
    views.push_back({record->id, record->user, record->peer, record->age(),
                     record->memory().total_bytes(), 0, state_of(*record),
                     describe_progress(record->worker->activity()), /*has_worker=*/true,
                     record->worker->usage()});
  }
  for (const auto& [id, record] : parked_.by_id()) {
    if (std::ranges::count(views, id, &SessionView::id) == 0) views.push_back(view_of(record));
  }
  return views;
}

void Sessions::park(SessionRecord& record, Urgency urgency) {
  if (record.worker->is_parking() || record.worker->is_ending()) return;
  const auto on_stay = [this, &record, urgency](const std::string& why) {
    parked_.remove_part(record.id);
    record.next_parking = Clock::now() + (why.empty() ? 1s : kRetryTime);
    if (!why.empty() && std::exchange(record.why_it_stays, why) != why)
      spdlog::warn("session {} of {} can't be parked: {}", record.id, record.user, why);
    if (urgency != Urgency::OVERDUE || why.empty()) return;
    record.worker->end(concat(describe_expiry(record.worker->activity().absence),
                              ". It could not be parked: ", why));
  };
  try {
    // With no store, the disk alone is the limit.
    const std::uint64_t quota_bytes = record.limits.store_bytes.value_or(0);
    const std::uint64_t used_bytes = parked_.bytes_of_others(record.user, record.id);
    record.worker->park(
        urgency, parked_.create_part(record.id),
        quota_bytes == 0 ? UINT64_MAX : quota_bytes - std::min(used_bytes, quota_bytes), on_stay);
  } catch (const Error& error) {
    on_stay(error.what());
  }
}

// The worker has the last word, since what it has reported may be a second old.
bool Sessions::is_unused(const SessionRecord& record) const {
  const WorkerProcess::Activity& activity = record.worker->activity();
  return record.limits.park_seconds > 0 && !activity.is_detached && !record.worker->is_ending() &&
         (!activity.is_connected || activity.idleness >= park_after_);
}

void Sessions::park_those_due() {
  for (SessionRecord& record : records_) {
    if (record.id.empty() || closing_ || !is_unused(record)) continue;
    const std::chrono::seconds absence = record.worker->activity().absence;
    if (outlasts_linger(record.limits, park_after_) &&
        std::cmp_greater_equal(absence.count(), record.limits.linger_seconds.value_or(0))) {
      park(record, Urgency::OVERDUE);
    } else if (Clock::now() >= record.next_parking && (draining_ || absence >= park_after_)) {
      park(record, draining_ ? Urgency::WANTED : Urgency::ABSENT);
    }
  }
}

// The asker's own wait has the deadline. Nobody waits that long for a worker that is stuck.
kj::Promise<void> Sessions::until_parked(const std::string& id) {
  const SessionRecord* const record = find(id);
  if (record == nullptr || !record->worker->is_parking() || record->worker->is_silent())
    return kj::READY_NOW;
  return loop_.after(kWatchInterval).then([this, id] { return until_parked(id); });
}

// One whose client has gone comes before an idle one, and a large one before a small one.
kj::Promise<bool> Sessions::make_room(const std::string& asker, std::uint32_t device, bool is_quota,
                                      std::vector<std::string> tried) {
  const SessionRecord* const needy = find(asker);
  SessionRecord* chosen = nullptr;
  std::pair<bool, std::uint64_t> best;
  for (SessionRecord& record : records_) {
    if (needy == nullptr || record.id.empty() || &record == needy ||
        (is_quota && record.user != needy->user) || std::ranges::count(tried, record.id) > 0 ||
        !(record.worker->is_parking() ||
          (is_unused(record) &&
           (record.why_it_stays.empty() || Clock::now() >= record.next_parking))))
      continue;
    const Ledger::Row& row = record.memory();
    // All CPU devices are the same memory.
    const std::uint64_t size_bytes =
        has_gpus() || is_quota
            ? std::max(row.held_bytes.at(device).load(), row.reserved_bytes.at(device).load())
            : row.total_bytes();
    const std::pair rank(!record.worker->is_connected(), size_bytes);
    if (size_bytes == 0 || (chosen != nullptr && rank <= best)) continue;
    chosen = &record;
    best = rank;
  }
  if (chosen == nullptr) return false;
  park(*chosen, Urgency::WANTED);
  tried.push_back(chosen->id);
  return until_parked(chosen->id)
      .then([this, asker, device, is_quota, tried]() -> kj::Promise<bool> {
        if (find(tried.back()) == nullptr) return true;
        return make_room(asker, device, is_quota, tried);
      });
}

kj::Promise<void> Sessions::park_all() {
  closing_ = true;
  kj::Vector<kj::Promise<void>> parked;
  for (const SessionRecord* const record : all()) {
    if (record->limits.park_seconds == 0) continue;
    parked.add(until_parked(record->id).then([this, id = record->id] {
      if (SessionRecord* const staying = find(id)) park(*staying, Urgency::STOPPING);
      return until_parked(id);
    }));
  }
  return kj::joinPromises(parked.releaseAsArray());
}

// One with no outcome has been parked.
void Sessions::write_record(const SessionRecord& record, std::optional<std::string> outcome) {
  const bool is_parked = !outcome;
  const std::int64_t now = seconds_since_1970();
  const std::chrono::seconds time =
      is_parked ? std::chrono::seconds(record.limits.park_seconds.value_or(0)) : kOutcomeTime;
  const WorkerProcess::Activity& activity = record.worker->activity();
  ParkedRecord kept{.id = record.id,
                    .user = record.user,
                    .token_hash = record.token_hash,
                    .secret_hash = record.secret_hash,
                    .peer = record.peer,
                    .started_at = now - record.age().count(),
                    .kept_until = now + time.count(),
                    .is_detached = activity.is_detached,
                    .progress = outcome == kCrashed ? "" : describe_progress(activity),
                    .outcome = std::move(outcome)};
  for (const std::uint32_t position : record.worker->device_order())
    kept.devices.push_back(position < devices_.size() ? devices_[position] : "");
  try {
    parked_.keep(std::move(kept), /*has_part=*/is_parked);
    if (is_parked) spdlog::info("session {} of {} is parked", record.id, record.user);
  } catch (const std::exception& error) {
    spdlog::error("can't keep session {} on the disk: {}", record.id, printable(error.what()));
  }
}

// For a session whose worker has exited. Says whether it lives on.
bool Sessions::keep_on_disk(const SessionRecord& record, const std::string& reason) {
  const WorkerProcess& worker = *record.worker;
  const WorkerProcess::Activity& activity = worker.activity();
  const bool is_parked = worker.parting() == Parting::kParked;
  const bool was_closed = worker.parting() == Parting::kEnded && !closing_;
  if (record.is_waking && !record.is_dismissed && !was_closed) {
    parked_.remove_part(record.id);
    if (is_parked || closing_) return true;
    spdlog::error("session {} of {} stays on the disk: {}", record.id, record.user, reason);
    parked_.note_trouble(record.id, reason);
    return true;
  }
  if (record.is_dismissed || !(is_parked || activity.is_detached)) {
    parked_.remove(record.id);
    return false;
  }
  write_record(record, is_parked ? std::nullopt : std::optional(activity.outcome.value_or(reason)));
  parked_.remove_part(record.id);
  return is_parked && parked_.find(record.id) != nullptr;
}

Fate Sessions::inquire(std::string_view secret_hash, wire::Gate::Wish wish) {
  for (const SessionRecord* const record : all()) {
    if (net::secrets_equal(record->secret_hash, secret_hash)) return {Fate::Kind::kAwake};
  }
  const auto& all_parked = parked_.by_id();
  const auto found = std::ranges::find_if(all_parked, [&](const auto& each) {
    return !each.second.outcome && net::secrets_equal(each.second.secret_hash, secret_hash);
  });
  if (found == all_parked.end()) return {Fate::Kind::kEnded, end_reason(secret_hash)};
  const ParkedRecord parked = found->second;
  if (!parked.trouble.empty()) return {Fate::Kind::kEnded, parked.trouble};
  if (wish == wire::Gate::Wish::END) {
    drop_parked(parked.id, "the client closed it");
    return {Fate::Kind::kEnded, end_reason(secret_hash)};
  }
  if (wish != wire::Gate::Wish::WAKE) return {Fate::Kind::kParked};
  try {
    wake(parked);
    return {Fate::Kind::kAwake};
  } catch (const Error& error) {
    return {Fate::Kind::kParked, error.what()};
  }
}

void Sessions::wake(const ParkedRecord& parked) {
  const Records records = state_.read();
  const User* const user = records.user_with(parked.token_hash);
  if (user == nullptr || has_passed(user->expires_at))
    throw Error(ErrorKind::kDenied, user == nullptr ? kRevoked : kExpired);
  SessionRecord wanted{
      .id = parked.id,
      .user = user->name,
      .token_hash = parked.token_hash,
      .secret_hash = parked.secret_hash,
      .peer = parked.peer,
      .started = Clock::now() - std::chrono::seconds(seconds_since_1970() - parked.started_at),
      .limits = limits_in_force(user->name, user->limits, defaults_),
      .expires_at = user->expires_at,
      .is_waking = true};
  const std::vector<std::uint32_t> granted = devices_for(*user);
  for (const std::string& name : parked.devices) {
    wanted.devices.push_back(std::ranges::find(devices_, name) - devices_.begin());
    if (std::ranges::count(granted, wanted.devices.back()) > 0) continue;
    throw Error(ErrorKind::kDenied, "it had the device ", printable(name),
                ", which the server no longer gives you; ask its operator for that");
  }
  if (const std::optional<std::string> why = refusal(wanted))
    throw Error(ErrorKind::kDenied, "the server can't start a session: ", *why);
  Descriptor file;
  try {
    file = parked_.open(parked.id);
  } catch (const Error& error) {
    parked_.note_trouble(parked.id, concat("it was parked, and can't be woken: ", error.what()));
    throw;
  }
  const SessionRecord& record = give_to_spare(std::move(wanted));
  spdlog::info("session {} of {} is waking in process {}", record.id, record.user,
               record.worker->pid());
  record.worker->give_parked_session(file);
  start(record, user - records.users.data(), /*keep_order=*/true);
}

// A detached session has no client to wake it, or to see that its server has crashed. So that
// outcome is on the disk while it runs.
kj::Promise<void> Sessions::tend_parked() {
  return loop_.after(kTendInterval).then([this] {
    for (const SessionRecord* const record : all()) {
      if (record->worker->activity().is_detached && parked_.find(record->id) == nullptr)
        write_record(*record, kCrashed);
    }
    for (const auto& [id, parked] : std::map(parked_.by_id())) {
      if (find(id) != nullptr) continue;
      if (has_passed(parked.kept_until)) {
        drop_parked(id,
                    "session expired, after it had been parked for as long as the server allows");
      } else if (parked.is_detached && !parked.outcome && parked.trouble.empty() &&
                 !devices_.empty()) {
        try {
          wake(parked);
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next turn tries again
        }
      }
    }
    return tend_parked();
  });
}

void Sessions::follow_parked(const Records& records) {
  for (const auto& [id, parked] : std::map(parked_.by_id())) {
    if (records.user_with(parked.token_hash) == nullptr) drop_parked(id, kRevoked);
  }
}

void Sessions::drop_parked(const std::string& id, const std::string& reason) {
  const ParkedRecord* const parked = parked_.find(id);
  if (parked == nullptr) return;
  if (!parked->outcome) {
    spdlog::info("session {} of {} ended: {}", id, parked->user, reason);
    note_end(parked->secret_hash, reason);
  }
  parked_.remove(id);
}

}  // namespace teletensor::server
