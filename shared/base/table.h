// This lays out rows of text in columns, for a terminal.
#pragma once

#include <algorithm>
#include <vector>

#include "shared/base/text.h"

namespace teletensor {

// The first row is the heading.
using Table = std::vector<std::vector<std::string>>;

inline std::string format_table(const Table& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i)
      widths[i] = std::max(widths[i], printable(row[i]).size() + 2);
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      std::string cell = printable(row[i]);
      cell.resize(std::max(cell.size(), widths[i]), ' ');
      text += cell;
    }
    text += '\n';
  }
  return text;
}

// After an empty line. One with only a heading is left out.
inline std::string format_section(const Table& rows) {
  return rows.size() > 1 ? "\n" + format_table(rows) : "";
}

}  // namespace teletensor
