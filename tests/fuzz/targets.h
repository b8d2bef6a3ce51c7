// What libFuzzer drives. A target may throw Error, and nothing else.
#pragma once

#include <string>
#include <vector>

namespace teletensor::fuzz {

void run_batch(std::string_view input);
std::vector<std::string> batch_seeds();

}  // namespace teletensor::fuzz
