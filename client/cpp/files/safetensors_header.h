// This lays tensors out for a safetensors file, on this machine or in a server's store.
#pragma once

#include "teletensor/safetensors.h"

namespace teletensor::detail {

struct SafetensorsPlan {
  // `op` is for messages.
  SafetensorsPlan(std::string_view op, const TensorsByName& tensors, const Metadata& metadata);

  std::vector<std::pair<std::string, Tensor>> ordered;  // As their bytes follow the header.
  std::string header;
  std::uint64_t data_bytes = 0;
};

}  // namespace teletensor::detail
