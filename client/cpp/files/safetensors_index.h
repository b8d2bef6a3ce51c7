// Where a safetensors file keeps each tensor, for reading parts of it.
#pragma once

#include "client/cpp/files/file.h"
#include "shared/tensor/layout.h"
#include "teletensor/safetensors.h"

namespace teletensor::detail {

struct SafetensorsIndex {
  struct Entry {
    std::string name;
    Layout layout;
    std::int64_t begin;  // From the end of the header.
  };

  // Reads and checks the header, and leaves the file at its end.
  explicit SafetensorsIndex(InputFile& file);

  Metadata metadata;
  std::vector<Entry> entries;  // In the order of their bytes.
};

}  // namespace teletensor::detail
