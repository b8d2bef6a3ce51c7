// These load and save files in the safetensors format.
#pragma once

#include <filesystem>
#include <map>

#include "teletensor/tensor.h"

namespace teletensor {

using TensorsByName = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

// Checks the whole header first, then streams each tensor to the device in pieces.
TELETENSOR_API TensorsByName load_safetensors(const std::filesystem::path& path,
                                              const Device& device, Metadata* metadata = nullptr);

// Replaces the file whole or not at all.
TELETENSOR_API void save_safetensors(const std::filesystem::path& path,
                                     const TensorsByName& tensors, const Metadata& metadata = {});

}  // namespace teletensor
