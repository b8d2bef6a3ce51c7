#pragma once

#include <algorithm>
#include <span>

namespace teletensor::gpu {

// Whether a GPU can run code that was compiled for those architectures, with PTX for the newest.
inline bool can_run(int gpu, std::span<const int> built) {
  return gpu >= *std::max_element(built.begin(), built.end()) ||
         std::any_of(built.begin(), built.end(),
                     [gpu](int code) { return code / 10 == gpu / 10 && code <= gpu; });
}

}  // namespace teletensor::gpu
