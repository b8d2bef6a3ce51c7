// This keeps tokens out of messages that quote what a user has typed.
#pragma once

#include <string>

namespace teletensor::net {

// A link in the wrong place may be quoted as a file's name, say, or as an argument too many. Its
// token is 32 hexadecimal digits before an '@', which a browser may have escaped.
inline std::string without_tokens(std::string text) {
  constexpr std::size_t kShortest = 16;
  for (std::size_t end = kShortest; end < text.size(); ++end) {
    if (text[end] != '@' && text.compare(end, 3, "%40") != 0) continue;
    const std::size_t start = text.find_last_not_of("0123456789abcdefABCDEF", end - 1) + 1;
    if (end - start < kShortest) continue;
    text.replace(start, end - start, "TOKEN");
    end = start + kShortest - 1;
  }
  return text;
}

}  // namespace teletensor::net
