#include "server/settings/limits.h"

#include "shared/base/error.h"

namespace teletensor::server {

using enum LimitField::Unit;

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
  const bool is_switch = member == &Limits::cache_bytes || member == &Limits::store_bytes ||
                         member == &Limits::park_seconds;
  if (amount == 0) return is_switch ? "off" : "none";
  if (unit == kCount) return concat(amount);
  return unit == kBytes ? format_bytes(amount) : format_duration(std::chrono::seconds(amount));
}

std::string describe_expiry(std::chrono::seconds absence) {
  return concat("session expired, after ", format_duration(absence),
                " with no word from its client");
}

Limits limits_in_force(std::string_view user, const Limits& own, const Limits& servers) {
  constexpr std::chrono::seconds kOwnersLinger = std::chrono::hours(12);
  Limits usual;
  for (const LimitField& field : kLimitFields) usual.*field.member = field.usual;
  if (user == "owner") usual.linger_seconds = kOwnersLinger.count();
  Limits limits = own.over(servers).over(usual);
  // The server's own number is for each session, and the worker already has it.
  limits.threads = own.threads.value_or(0);
  return limits;
}

}  // namespace teletensor::server
