// This makes the line that the `teletensor` command prints for arguments that it can't parse.
#pragma once

#include "shared/base/text.h"

namespace teletensor {

// Some of CLI11's messages already start with the command's name.
inline std::string usage_error(std::string_view what) {
  constexpr std::string_view kPrefix = "teletensor: ";
  return concat(what.starts_with(kPrefix) ? "" : kPrefix, printable(what), "; see --help\n");
}

}  // namespace teletensor
