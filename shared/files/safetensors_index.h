// An index says where a safetensors file keeps each tensor, for reading parts of it.
#pragma once

#include <functional>
#include <map>

#include "shared/files/file.h"
#include "shared/tensor/dtype.h"
#include "shared/tensor/layout.h"

namespace teletensor::detail {

namespace safetensors {

inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
inline constexpr const char* kMetadataKey = "__metadata__";
// In the order of DType.
inline constexpr auto kDTypeNames = std::to_array<std::string_view>(
    {"BOOL", "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64",
     "C32", "C64", "C128", "F8_E4M3", "F8_E5M2"});

inline std::string in_quotes(const std::string& name) {
  return "'" + printable(name.substr(0, 200)) + "'";
}

}  // namespace safetensors

struct SafetensorsIndex {
  struct Entry {
    std::string name;
    Layout layout;
    std::int64_t begin;  // From the end of the header.
  };

  // Reads and checks the header, and leaves the file at its end. With `as_bytes` a tensor may have
  // any dtype, and its entry is of its bytes.
  explicit SafetensorsIndex(InputFile& file, bool as_bytes = false);
  // For a header that is in no file here. `refuse` makes the error for a reason.
  using Refuse = std::function<Error(const std::string& why)>;
  SafetensorsIndex(const std::string& text, const Refuse& refuse, bool as_bytes = false);

  std::uint64_t data_bytes() const {
    return entries.empty() ? 0 : entries.back().begin + entries.back().layout.extent_bytes();
  }

  std::map<std::string, std::string> metadata;
  std::vector<Entry> entries;  // In the order of their bytes.
};

}  // namespace teletensor::detail
