// These read values as people type them, and write them for people to read.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace teletensor {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

// Drops what pasting adds around a value: spaces, line ends, quotes, <angle brackets> and a BOM.
// Call it where a value enters the program, so that the parsers behind need not.
std::string_view strip_pasted(std::string_view text);

std::string lowercase(std::string_view text);

// Escapes control characters, so that text from elsewhere can't forge a log line or drive a
// terminal.
std::string printable(std::string_view text);

// The whole of `text` as a decimal number.
std::optional<std::uint64_t> parse_number(std::string_view text);

// "8GiB", "8 gb", "1.5g". Single letters and "iB" units are powers of 1024, "B" units of 1000.
std::uint64_t parse_bytes(std::string_view text);

// "1.5 GiB".
std::string format_bytes(std::uint64_t bytes);

// "90s", "15 min", "12h", "1.5 days".
std::chrono::seconds parse_duration(std::string_view text);

// "0.25 s", "45 s", "15 min", "1.5 h", "30 days".
std::string format_duration(std::chrono::duration<double> time);

std::string to_hex(std::string_view bytes);
std::optional<std::string> from_hex(std::string_view hex);

// What an `errno` value means, starting in lower case.
std::string describe_errno(int number);

}  // namespace teletensor
