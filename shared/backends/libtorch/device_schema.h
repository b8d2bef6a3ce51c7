// These ops are about a device rather than its tensors.
#pragma once

#include <array>

namespace teletensor::libtorch {

inline constexpr std::array kDeviceSchemas = {
    // The server's time in milliseconds, as one float64, once all earlier ops have finished.
    "teletensor::clock(Device device) -> Tensor",
    // 86 for sm_86, or 0 for a CPU.
    "teletensor::architecture(Device device) -> int",
};

}  // namespace teletensor::libtorch
