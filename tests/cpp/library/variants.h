// Experts of every variant, for the tests of sharding.
#pragma once

#include "tests/cpp/library/groups.h"

namespace teletensor::testing {

// "Dense", "Lora", "Awq", "AwqLora", "Nf4", "Nf4Window", "Nf4WindowLora", "Selectable" and "Mixed".
const std::vector<std::string>& variants();

// One owner's share of experts that the seed decides. They are on the host, and their adapters are
// not zero. A matrix is 192 values: a whole number of blocks for Nf4, but not for the windows.
sharding::Experts experts_of(const std::string& variant, const sharding::Ownership& ownership,
                             std::int64_t owner, std::uint64_t seed = 1);
inline constexpr std::int64_t kHidden = 8;
inline constexpr std::int64_t kInner = 24;

std::vector<std::byte> bytes_of(const Tensor& tensor);

// In names, roles, shapes, dtypes and bits.
void expect_same_parameters(const nn::Module& found, const nn::Module& expected);

}  // namespace teletensor::testing
