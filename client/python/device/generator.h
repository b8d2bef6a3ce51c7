// These are the random generators of remote devices. Their state is a seed and a count of the ops
// that have drawn from them, and lives on the client, so saving and restoring it costs no round
// trip.
#pragma once

#include <ATen/core/Generator.h>

namespace teletensor::device {

at::Generator new_generator(c10::DeviceIndex index);
const at::Generator& default_generator(c10::DeviceIndex index);

// Seeds every default generator, those of devices that are connected later included.
void seed_all(std::uint64_t seed);

// Advances the generator by that many ops, and returns its state before them, as a replay takes it.
std::uint64_t skip(const at::Generator& generator, std::uint64_t draws);
// Advances the generator, and returns the seed for one op.
std::uint64_t next_seed(const at::Generator& generator);
// How far this thread has advanced any generators.
std::uint64_t draws_of_this_thread();

}  // namespace teletensor::device
