// Settings reads a flat TOML file of settings, as people write one. Keys may be in any case, with -
// for _. Every error names the source, and the line where there is one.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shared/base/error.h"

namespace teletensor {

class Settings {
 public:
  Settings() = default;
  // Refuses a key that is not among the known ones.
  Settings(std::string_view toml, std::string source, const std::vector<std::string_view>& known);

  // As a flag would take it: a number as its digits, and a list with commas between its items.
  std::optional<std::string> text(const std::string& key) const;
  std::optional<std::uint64_t> number(const std::string& key, std::uint64_t largest) const;

  // The key's text as `parse` reads it.
  template <class Parse>
  auto parsed(const std::string& key, const Parse& parse) const {
    const std::optional<std::string> value = text(key);
    try {
      return value ? std::optional(parse(*value)) : std::nullopt;
    } catch (const Error& error) {
      throw refusal(key, error.what());
    }
  }

  Error refusal(const std::string& key, std::string_view why) const;

 private:
  struct Setting {
    std::string text;
    std::uint32_t line = 0;
  };

  std::string source_;
  std::map<std::string, Setting> by_key_;
};

// Text as a TOML string.
std::string toml_quoted(std::string_view text);

// The items of a list that has commas or spaces between them.
std::vector<std::string> split_list(std::string_view text);

// How many characters must be added, dropped or changed to make the one into the other.
std::size_t edit_distance(std::string_view from, std::string_view to);

}  // namespace teletensor
