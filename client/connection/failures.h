// This keeps what a client knows of its session's failed ops, from the receipts. The schema's
// `Receipt.failure` explains incidents, causes, threads and positions. The stream's lock guards it.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "shared/base/error.h"

namespace teletensor::client {

// What a wait got in place of its result.
struct Failure {
  Error error;
  std::uint64_t cause = 0;
  bool is_incident = false;
};

struct Incident {
  std::uint64_t number = 0;
  std::uint64_t thread = 0;
  std::uint64_t position = 0;
  Failure failure;
  std::uint64_t batch = 0;  // Whose receipt told of it.
};

// Instructions of one thread that have not taken effect, from position `first` to `last`.
struct Skipped {
  std::uint64_t thread = 0;
  std::uint64_t first = 0;
  std::uint64_t last = UINT64_MAX;  // For as long as the incident is open.
};

// What has become of the instructions so far.
struct Verdicts {
  // Up to this position, every instruction that is not listed here has taken effect.
  std::uint64_t settled = 0;
  std::vector<Skipped> open;
  std::vector<Skipped> recovered;  // Since they were last asked for.
};

class Failures {
 public:
  std::uint64_t settled() const { return settled_; }
  bool has_incidents() const { return !open_.empty(); }

  void note_receipt(std::uint64_t settled, std::vector<Incident> incidents);

  // For the thread's next wait, since nobody was there for the one that failed.
  void keep(std::uint64_t thread, const Failure& failure);
  // These two look in one thread, or with none in all. The second gives the failure of an incident
  // that was known by that batch.
  std::optional<Failure> take_kept(std::optional<std::uint64_t> thread);
  std::optional<Failure> find_incident(std::optional<std::uint64_t> thread,
                                       std::uint64_t batch = UINT64_MAX) const;

  // Ends the incidents that have that cause, as of that position, and returns their numbers.
  std::vector<std::uint64_t> recover(std::uint64_t cause, std::optional<std::uint64_t> thread,
                                     std::uint64_t position);

  Verdicts take_verdicts();

 private:
  std::uint64_t settled_ = 0;
  std::vector<Incident> open_;
  std::vector<Skipped> recovered_;
  std::map<std::uint64_t, Failure> kept_;  // By thread.
};

}  // namespace teletensor::client
