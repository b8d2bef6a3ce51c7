// A finding is one of the lines that `teletensor doctor` prints.
#pragma once

#include <array>
#include <cstdint>
#include <iostream>

#include "shared/base/text.h"

namespace teletensor {

enum class Finding : std::uint8_t { kOk, kWarning, kFailed };

inline void print_finding(Finding finding, std::string_view subject, std::string_view text) {
  constexpr std::array kMarks = {"ok      ", "warning ", "FAILED  "};
  std::cout << kMarks.at(std::size_t(finding)) << subject << ": " << text << '\n' << std::flush;
}

// Prints what the check returns or throws.
template <class Check>
bool passes(std::string_view subject, const Check& check) {
  try {
    print_finding(Finding::kOk, subject, check());
    return true;
  } catch (const std::exception& error) {
    print_finding(Finding::kFailed, subject, printable(error.what()));
    return false;
  }
}

}  // namespace teletensor
