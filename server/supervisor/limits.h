// What a user may take. The server's settings give the defaults, and an invitation overrides them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace teletensor::server {

// 0 is no limit, except that for the cache it is no cache.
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
};

extern const std::array<LimitField, 7> kLimitFields;

// With every field set.
Limits limits_in_force(std::string_view user, const Limits& own, const Limits& servers);

}  // namespace teletensor::server
