#include "client/connection/undo_log.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace teletensor::client {

bool& UndoLog::is_undoing() {
  thread_local bool undoing = false;
  return undoing;
}

void UndoLog::remember(Undo undo, std::uint64_t held_bytes) {
  constexpr std::uint64_t kEntryBytes = 256;
  if (!is_needed()) return;
  const std::scoped_lock lock(mutex_);
  const auto [thread, position] = stream_.here();
  by_thread_[thread].push_back({position, held_bytes + kEntryBytes, std::move(undo)});
  size_bytes_ += held_bytes + kEntryBytes;
  seen_verdicts_ = 0;  // The receipt that settles it may have come just now.
}

void UndoLog::apply_verdicts() {
  const std::uint64_t count = stream_.verdict_count() + 1;
  if (is_undoing() || seen_verdicts_.exchange(count) == count) return;
  // Entries are run and destroyed without the lock, since either may call anything.
  std::vector<std::pair<Entry, std::uint64_t>> due;
  std::vector<Entry> dropped;
  {
    const std::scoped_lock lock(mutex_);
    const Verdicts verdicts = stream_.take_verdicts();
    for (auto& [thread, entries] : by_thread_) {
      for (const Skipped& skipped : verdicts.recovered) {
        if (skipped.thread != thread) continue;
        const auto first = std::ranges::lower_bound(entries, skipped.first, {}, &Entry::position);
        const auto end = std::ranges::upper_bound(entries, skipped.last, {}, &Entry::position);
        for (Entry& entry : std::ranges::subrange(first, end))
          due.emplace_back(std::move(entry), skipped.first);
        entries.erase(first, end);
      }
      std::uint64_t safe = verdicts.settled;
      for (const Skipped& skipped : verdicts.open) {
        if (skipped.thread == thread) safe = std::min(safe, skipped.first - 1);
      }
      for (; !entries.empty() && entries.front().position <= safe; entries.pop_front())
        dropped.push_back(std::move(entries.front()));
    }
    std::erase_if(by_thread_, [](const auto& thread) { return thread.second.empty(); });
    for (const Entry& entry : dropped) size_bytes_ -= entry.size_bytes;
    for (const auto& [entry, position] : due) size_bytes_ -= entry.size_bytes;
  }
  struct Undoing {
    Undoing() { is_undoing() = true; }
    ~Undoing() { is_undoing() = false; }
  } const undoing;
  for (const auto& [entry, position] : std::views::reverse(due)) entry.undo(position);
}

}  // namespace teletensor::client
