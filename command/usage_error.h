// This makes the line that the `teletensor` command prints when it fails.
#pragma once

#include "shared/base/text.h"
#include "shared/net/redaction.h"

namespace teletensor {

inline std::string failure_line(std::string_view what) {
  return concat("teletensor: ", net::without_tokens(std::string(what)), "\n");
}

// Some of CLI11's messages already start with the command's name.
inline std::string usage_error(std::string_view what) {
  constexpr std::string_view kPrefix = "teletensor: ";
  if (what.starts_with(kPrefix)) what.remove_prefix(kPrefix.size());
  return failure_line(printable(what) + "; see --help");
}

}  // namespace teletensor
