#include "shared/base/settings.h"

// With NDEBUG, toml++ has the compiler assume what it would otherwise assert, and a malformed table
// header makes some of that false. It goes on to report such a header, so it gets neither.
#undef NDEBUG
#define TOML_ASSERT(condition) static_assert(true)
#include <toml++/toml.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace teletensor {
namespace {

std::optional<std::string> as_text(const toml::node& node) {
  if (const auto* const integral = node.as_integer()) return concat(integral->get());
  if (const auto* const flag = node.as_boolean()) return flag->get() ? "on" : "off";
  if (const auto* const text = node.as_string()) return std::string(strip_pasted(text->get()));
  return std::nullopt;
}

// How many characters must be added, dropped or changed to make the one into the other.
std::size_t distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t best =
          std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter == to[i - 1] ? 0 : 1)});
      diagonal = std::exchange(row[i], best);
    }
  }
  return row.back();
}

toml::table parse_toml(std::string_view text, std::string_view source) {
  // toml++ has undefined behaviour where it asks whether certain letters, such as Cyrillic ones,
  // are spaces. It asks outside strings, which a copy in ASCII rules out, and in multi-line ones.
  std::string ascii(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  std::ranges::replace_if(ascii, [](char byte) { return (byte & 0x80) != 0; }, '?');
  if (!text.ends_with(ascii) && ascii.find(R"(""")") != std::string::npos) {
    throw Error(ErrorKind::kFormat, source,
                R"(: a file that is not all ASCII can't have """; use single quotation marks)");
  }
  try {
    std::ignore = toml::parse(ascii);
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    // The library's description may quote the line, which may hold a link.
    const std::string_view why = error.description();
    throw Error(ErrorKind::kFormat, source, ", line ", error.source().begin.line, ": ",
                printable(why.substr(0, why.find(", saw"))),
                "; it must be TOML in UTF-8, with lines such as: key = \"value\"");
  }
}

}  // namespace

Settings::Settings(std::string_view toml, std::string source,
                   const std::vector<std::string_view>& known)
    : source_(std::move(source)) {
  for (const auto& [typed, node] : parse_toml(toml, source_)) {
    std::string key = lowercase(strip_pasted(typed.str()));
    std::ranges::replace(key, '-', '_');
    const auto [entry, added] = by_key_.emplace(key, Setting{.line = node.source().begin.line});
    if (!added) throw refusal(key, "it is given twice; keep one");
    if (std::ranges::find(known, key) == known.end()) {
      std::string names;
      for (const std::string_view name : known) names += concat(names.empty() ? "" : ", ", name);
      const std::string_view nearest = std::ranges::min(known, {}, [&](std::string_view name) {
        return distance(std::string_view(key).substr(0, 100), name);
      });
      throw refusal(key, concat("there is no such setting; the nearest is ", nearest, ". Use ",
                                names, ", with no [section]"));
    }
    const auto scalar = [&](const toml::node& item) {
      if (auto value = as_text(item)) return *value;
      throw refusal(key, "write its value in quotes, or as a whole number");
    };
    std::string& text = entry->second.text;
    if (const auto* const array = node.as_array()) {
      for (const toml::node& item : *array) text += (text.empty() ? "" : ",") + scalar(item);
    } else {
      text = scalar(node);
    }
  }
}

Error Settings::refusal(const std::string& key, std::string_view why) const {
  return Error(ErrorKind::kValue, source_, ", line ", by_key_.at(key).line, ": ", printable(key),
               ": ", why);
}

std::optional<std::string> Settings::text(const std::string& key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? std::optional(found->second.text) : std::nullopt;
}

std::optional<std::uint64_t> Settings::number(const std::string& key, std::uint64_t largest) const {
  return parsed(key, [largest](const std::string& typed) {
    const std::optional<std::uint64_t> value = parse_number(typed);
    if (value && *value <= largest) return *value;
    throw Error(ErrorKind::kValue, "it must be a whole number from 0 to ", largest);
  });
}

std::string toml_quoted(std::string_view text) {
  const toml::value<std::string> value{std::string(text)};
  std::ostringstream quoted;
  quoted << toml::toml_formatter(value, toml::format_flags::allow_unicode_strings);
  return std::move(quoted).str();
}

std::vector<std::string> split_list(std::string_view text) {
  std::string spaced(strip_pasted(text));
  std::ranges::replace(spaced, ',', ' ');
  std::istringstream words(spaced);
  std::vector<std::string> items;
  for (std::string word; words >> word;) items.push_back(word);
  return items;
}

}  // namespace teletensor
