#include "shared/base/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <system_error>

#include "shared/base/error.h"

namespace teletensor {

std::string_view strip_pasted(std::string_view text) {
  static constexpr auto kWrappers =
      std::to_array<std::string_view>({" ", "\t", "\r", "\n", "\"", "'", "`", "<", ">", "\uFEFF",
                                       "\u00A0", "\u200B", "\u2018", "\u2019", "\u201C", "\u201D"});
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view wrapper : kWrappers) {
      if (text.starts_with(wrapper)) text.remove_prefix(wrapper.size());
      if (text.ends_with(wrapper)) text.remove_suffix(wrapper.size());
    }
  }
  return text;
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string printable(std::string_view text) {
  std::string safe;
  bool after_c2 = false;  // U+0080 to U+009F are control characters too.
  for (const char& c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (after_c2 && byte >= 0x80 && byte < 0xa0) {
      safe.pop_back();
      safe += "\\u00" + to_hex({&c, 1});
    } else if (byte < 0x20 || byte == 0x7f) {
      safe += "\\x" + to_hex({&c, 1});
    } else {
      safe += c;
    }
    after_c2 = byte == 0xc2;
  }
  return safe;
}

std::optional<std::uint64_t> parse_number(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

namespace {

// A number, and the word after it in lower case. `refuse` makes the error for a reason.
template <class Refuse>
std::pair<double, std::string> parse_quantity(std::string_view text, const Refuse& refuse) {
  const std::string typed = lowercase(text);
  const std::size_t digits = std::min(typed.find_first_not_of("0123456789."), typed.size());
  std::istringstream number(typed.substr(0, digits));
  number.imbue(std::locale::classic());
  double count = 0;
  if (!(number >> count) || !number.eof()) throw refuse("does not start with a number");
  const std::string_view unit = strip_pasted(std::string_view(typed).substr(digits));
  if (unit.empty()) throw refuse("has no unit");
  return {count, std::string(unit)};
}

}  // namespace

std::chrono::seconds parse_duration(std::string_view text) {
  const auto refuse = [&](std::string_view why) {
    return Error(ErrorKind::kValue, "the time '", printable(text), "' ", why,
                 "; write it like 90s, 15min, 12h or 30d");
  };
  constexpr auto kUnits = std::to_array<std::pair<std::string_view, double>>({{"seconds", 1},
                                                                              {"secs", 1},
                                                                              {"minutes", 60},
                                                                              {"mins", 60},
                                                                              {"hours", 3600},
                                                                              {"hrs", 3600},
                                                                              {"days", 86400},
                                                                              {"weeks", 604800}});
  const auto [count, unit] = parse_quantity(text, refuse);
  for (const auto& [name, seconds] : kUnits) {
    if (!name.starts_with(unit)) continue;
    if (count * seconds < 1 || count * seconds > 0x1p31) throw refuse("is out of range");
    return std::chrono::seconds(std::llround(count * seconds));
  }
  throw refuse("has an unknown unit");
}

std::string format_duration(std::chrono::duration<double> time) {
  const double seconds = time.count();
  const auto in = [&](double unit, std::string_view name) {
    return concat(std::round(seconds / unit * 10) / 10, name);
  };
  if (seconds < 120) return concat(seconds, " s");
  if (seconds < 7200) return in(60, " min");
  return seconds < 172800 ? in(3600, " h") : in(86400, " days");
}

std::uint64_t parse_bytes(std::string_view text) {
  const auto refuse = [&](std::string_view why) {
    return Error(ErrorKind::kValue, "the size '", printable(text), "' ", why,
                 "; write it like 8GiB or 500MB");
  };
  const auto [count, unit] = parse_quantity(text, refuse);
  const std::size_t power = std::string_view("bkmgt").find(unit.front());
  const std::string suffix = unit.substr(1);
  const bool known_suffix =
      suffix.empty() || (power > 0 && (suffix == "b" || suffix == "ib" || suffix == "i"));
  if (power == std::string_view::npos || !known_suffix) {
    throw refuse("has an unknown unit");
  }
  const double bytes = count * std::pow(suffix == "b" ? 1000.0 : 1024.0, power);
  if (bytes < 1 || bytes > 0x1p62) throw refuse("is out of range");
  return static_cast<std::uint64_t>(bytes);
}

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return concat(bytes, " B");
  static constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double count = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; count >= 1024; ++unit) count /= 1024;
  return concat(std::fixed, std::setprecision(1), count, " ", kUnits.at(unit));
}

std::string to_hex(std::string_view bytes) {
  static constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const char c : bytes) {
    hex += kDigits[static_cast<unsigned char>(c) >> 4];
    hex += kDigits[static_cast<unsigned char>(c) & 15];
  }
  return hex;
}

std::optional<std::string> from_hex(std::string_view hex) {
  if (hex.size() % 2 != 0) return std::nullopt;
  std::string bytes;
  for (const char* pair = hex.data(); pair != hex.data() + hex.size(); pair += 2) {
    unsigned char byte = 0;
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) return std::nullopt;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

std::string describe_errno(int number) {
  const std::string message = std::generic_category().message(number);
  return lowercase(message.substr(0, 1)) + message.substr(1);
}

}  // namespace teletensor
