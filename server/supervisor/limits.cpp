#include "server/supervisor/limits.h"

#include "shared/base/error.h"

namespace teletensor::server {

using enum LimitField::Unit;

const std::array<LimitField, 7> kLimitFields = {{
    {"memory", "memory_limit_bytes", &Limits::memory_bytes, kBytes,
     "A user's memory on each device, such as 8GiB [none]"},
    {"host_memory", "host_memory_limit_bytes", &Limits::host_memory_bytes, kBytes,
     "A user's memory on the host [none]"},
    {"cache", "cache_limit_bytes", &Limits::cache_bytes, kBytes,
     "A user's cache of weights, or off [64GiB]"},
    {"threads", "thread_limit", &Limits::threads, kCount, "For ops on the CPU [all cores]"},
    {"sessions", "session_limit", &Limits::sessions, kCount, "A user's sessions at once [32]"},
    {"linger", "linger_seconds", &Limits::linger_seconds, kSeconds,
     "How long a session waits for its client to come back [15min; 12h for the owner]"},
    {"idle", "idle_limit_seconds", &Limits::idle_seconds, kSeconds,
     "Ends a session that has run nothing for this long [none]"},
}};

Limits Limits::over(const Limits& others) const {
  Limits merged = *this;
  for (const LimitField& field : kLimitFields) {
    if (!(merged.*field.member)) merged.*field.member = others.*field.member;
  }
  return merged;
}

Limits::Value LimitField::parse(std::string_view text) const {
  constexpr std::uint64_t kMaxCount = 1024;
  constexpr std::uint64_t kShortestLinger = 3;
  const std::string typed = lowercase(text);
  if (typed == "default") return std::nullopt;
  const bool none = typed == "none" || typed == "off" || typed == "0";
  if (unit == kBytes) return none ? 0 : parse_bytes(text);
  if (unit == kSeconds) {
    const std::uint64_t seconds = none ? 0 : parse_duration(text).count();
    if (member != &Limits::linger_seconds || seconds >= kShortestLinger) return seconds;
    throw Error(ErrorKind::kValue,
                "it must be 3s or more, since a client is heard from once a second");
  }
  const std::optional<std::uint64_t> count = none ? 0 : parse_number(typed);
  if (count && *count <= kMaxCount) return count;
  throw Error(ErrorKind::kValue, "it must be a whole number from 0 to ", kMaxCount);
}

std::string LimitField::format(std::uint64_t amount) const {
  if (amount == 0) return member == &Limits::cache_bytes ? "off" : "none";
  if (unit == kCount) return concat(amount);
  return unit == kBytes ? format_bytes(amount) : format_duration(std::chrono::seconds(amount));
}

Limits limits_in_force(std::string_view user, const Limits& own, const Limits& servers) {
  constexpr std::uint64_t kMinute = 60;
  const Limits usual{
      0, 0, std::uint64_t{64} << 30, 0, 32, (user == "owner" ? 12 * 60 : 15) * kMinute, 0};
  Limits limits = own.over(servers).over(usual);
  limits.threads =
      own.threads.value_or(0);  // The server's are for each session, and the worker has them.
  return limits;
}

}  // namespace teletensor::server
