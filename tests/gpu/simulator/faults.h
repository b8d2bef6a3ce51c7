// How a test makes the simulated GPUs fail.
#pragma once

#include <cstdint>
#include <string_view>

namespace teletensor::simulator {

inline constexpr std::size_t kMemoryBytes = std::size_t{2} << 30;

// An upload that starts with these bytes ruins the context, as a kernel's bad address would.
inline constexpr std::string_view kRuinousBytes = "ruin the context";

// NCCL reports an error in a reduction of the one length, and never ends one of the other.
inline constexpr std::int64_t kFailingCount = 4242;
inline constexpr std::int64_t kEndlessCount = 4243;

// A Fourier transform of this length ruins a graph's capture, as a library that waits would.
inline constexpr std::int64_t kUncapturableLength = 13;

// While the simulator's folder has a file of this name, rank 1 fails to join its communicator.
inline constexpr std::string_view kNoNcclFile = "no-nccl";

}  // namespace teletensor::simulator
