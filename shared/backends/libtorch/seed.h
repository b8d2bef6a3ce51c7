// The client owns the state of its random generators, and sends a seed with each random op.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace teletensor::libtorch {

// Makes what the device's default generator draws next depend on all 64 bits of `seed`, and on
// nothing else.
void seed_device(c10::Device device, std::uint64_t seed);

// The seed that was last given to seed_device for that device.
std::uint64_t last_seed(c10::Device device);

}  // namespace teletensor::libtorch
