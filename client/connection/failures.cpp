#include "client/connection/failures.h"

#include <utility>

namespace teletensor::client {
namespace {

// As many incidents as a server keeps.
constexpr std::size_t kMaxRemembered = 1024;

template <class Item>
void append(std::vector<Item>& items, Item item) {
  if (items.size() == kMaxRemembered) items.erase(items.begin());
  items.push_back(std::move(item));
}

}  // namespace

void Failures::note_receipt(std::uint64_t settled, std::vector<Incident> incidents) {
  settled_ = std::max(settled_, settled);
  for (Incident& incident : incidents) append(open_, std::move(incident));
}

// An incident is reported again by every wait until the program has been told.
void Failures::keep(std::uint64_t thread, const Failure& failure) {
  if (failure.is_incident) return;
  if (kept_.size() == kMaxRemembered) kept_.erase(kept_.begin());
  kept_.try_emplace(thread, failure);
}

std::optional<Failure> Failures::take_kept(std::optional<std::uint64_t> thread) {
  const auto found = thread ? kept_.find(*thread) : kept_.begin();
  if (found == kept_.end()) return std::nullopt;
  return kept_.extract(found).mapped();
}

std::optional<Failure> Failures::find_incident(std::optional<std::uint64_t> thread,
                                               std::uint64_t batch) const {
  for (const Incident& incident : open_) {
    if ((!thread || incident.thread == thread) && incident.batch <= batch) return incident.failure;
  }
  return std::nullopt;
}

std::vector<std::uint64_t> Failures::recover(std::uint64_t cause,
                                             std::optional<std::uint64_t> thread,
                                             std::uint64_t position) {
  std::vector<std::uint64_t> numbers;
  std::erase_if(open_, [&](const Incident& incident) {
    if (incident.failure.cause != cause || (thread && incident.thread != thread)) return false;
    numbers.push_back(incident.number);
    append(recovered_, {incident.thread, incident.position, position});
    return true;
  });
  return numbers;
}

Verdicts Failures::take_verdicts() {
  Verdicts verdicts{settled_, {}, std::exchange(recovered_, {})};
  for (const Incident& incident : open_)
    verdicts.open.push_back({incident.thread, incident.position});
  return verdicts;
}

}  // namespace teletensor::client
