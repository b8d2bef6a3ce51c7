// Limits say what a user may take. The server's settings give the defaults, and an invitation
// overrides them.
//
// A new limit is a member and a row here. It then has its flags, its place in the state file and in
// `status`, and reaches each worker as part of its SessionConfig.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace teletensor::server {

// 0 is no limit, except that it turns off the cache, the store and parking.
struct Limits {
  using Value = std::optional<std::uint64_t>;

  // These, and the others for those that are unset.
  Limits over(const Limits& others) const;

  Value memory_bytes;  // On each device, over all of the user's sessions.
  Value host_memory_bytes;
  Value cache_bytes;
  Value threads;
  Value sessions;
  Value linger_seconds;
  Value idle_seconds;
  Value store_bytes;
  Value park_seconds;
};

struct LimitField {
  enum class Unit : std::uint8_t { kBytes, kCount, kSeconds };

  // As people type it. "none" and "off" are 0, and "default" is unset.
  Limits::Value parse(std::string_view text) const;
  std::string format(std::uint64_t amount) const;

  const char* key;         // In settings. A flag has dashes for its underscores.
  const char* stored_key;  // In files and JSON.
  Limits::Value Limits::* member;
  Unit unit;
  const char* help;
  std::uint64_t usual = 0;  // If neither the server's settings nor the invitation give one.
};

inline constexpr auto kLimitFields = [] {
  using enum LimitField::Unit;
  return std::to_array<LimitField>({
      {"memory", "memory_limit_bytes", &Limits::memory_bytes, kBytes,
       "A user's memory on each device, such as 8GiB [none]"},
      {"host_memory", "host_memory_limit_bytes", &Limits::host_memory_bytes, kBytes,
       "A user's memory on the host [none]"},
      {"cache", "cache_limit_bytes", &Limits::cache_bytes, kBytes,
       "A user's cache of weights, or off [64GiB]", std::uint64_t{64} << 30},
      {"threads", "thread_limit", &Limits::threads, kCount, "For ops on the CPU [all cores]"},
      {"sessions", "session_limit", &Limits::sessions, kCount, "A user's sessions at once [32]",
       32},
      {"linger", "linger_seconds", &Limits::linger_seconds, kSeconds,
       "How long a session waits in memory for its client [15min; 12h for the owner]", 900},
      {"idle", "idle_limit_seconds", &Limits::idle_seconds, kSeconds,
       "Ends a session that has run nothing for this long [none]"},
      {"store", "store_limit_bytes", &Limits::store_bytes, kBytes,
       "A user's store of models, checkpoints and data, or off [256GiB]", std::uint64_t{256} << 30},
      {"park", "park_seconds", &Limits::park_seconds, kSeconds,
       "How long a session that is parked on disk is kept, or off [7d]", 7 * 24 * 3600},
  });
}();

// Whether a session whose client stays away is parked before it would expire.
inline bool outlasts_linger(const Limits& limits, std::chrono::seconds park_after) {
  return limits.park_seconds.value_or(0) > 0 &&
         std::cmp_greater(limits.linger_seconds.value_or(0), park_after.count());
}

// Why such a session has ended.
std::string describe_expiry(std::chrono::seconds absence);

// With every field set.
Limits limits_in_force(std::string_view user, const Limits& own, const Limits& servers);

}  // namespace teletensor::server
