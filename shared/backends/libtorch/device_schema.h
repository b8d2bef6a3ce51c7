// These ops are about a device rather than its tensors.
#pragma once

#include <array>

namespace teletensor::libtorch {

inline constexpr std::array kDeviceSchemas = {
    // The server's time in milliseconds, as one float64, once all earlier ops have finished.
    "teletensor::clock(Device device) -> Tensor",
    // 86 for sm_86, or 0 for a CPU.
    "teletensor::architecture(Device device) -> int",
    // For each name, that one of the device's Figures as an int64, or -1 if it is unknown.
    "teletensor::figures(Device device, str[] names) -> Tensor",
};

}  // namespace teletensor::libtorch
