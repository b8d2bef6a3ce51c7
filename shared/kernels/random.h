// These random numbers depend only on the seed and the element's position, so that every device and
// any number of threads draw the same ones. Elements 2i and 2i + 1 take the two halves of block i
// of Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
#pragma once

#include <numbers>

#include "shared/kernels/frame.h"
#include "shared/ops/core/creation.h"

namespace teletensor::kernels {

template <class T>
struct Two {
  T first;
  T second;
};

TT_HOST_DEVICE inline Two<std::uint64_t> philox(std::uint64_t seed, std::uint64_t block) {
  auto key_low = std::uint32_t(seed);
  auto key_high = std::uint32_t(seed >> 32);
  std::uint32_t words[4] = {std::uint32_t(block), std::uint32_t(block >> 32), 0, 0};
  for (int round = 0; round < 10; ++round, key_low += 0x9e3779b9, key_high += 0xbb67ae85) {
    const std::uint64_t left = std::uint64_t{0xd2511f53} * words[0];
    const std::uint64_t right = std::uint64_t{0xcd9e8d57} * words[2];
    words[0] = std::uint32_t(right >> 32) ^ words[1] ^ key_low;
    words[1] = std::uint32_t(right);
    words[2] = std::uint32_t(left >> 32) ^ words[3] ^ key_high;
    words[3] = std::uint32_t(left);
  }
  return {std::uint64_t{words[1]} << 32 | words[0], std::uint64_t{words[3]} << 32 | words[2]};
}

// The top `digits` bits, as a fraction in [0, 1).
template <class W>
TT_HOST_DEVICE W fraction(std::uint64_t bits, int digits) {
  return W(std::int64_t(bits >> (64 - digits))) / W(std::int64_t{1} << digits);
}

template <class W>
struct Uniform {
  int digits;  // No more than the dtype has, so that rounding can't reach 1.

  TT_HOST_DEVICE Two<W> operator()(Two<std::uint64_t> bits) const {
    return {fraction<W>(bits.first, digits), fraction<W>(bits.second, digits)};
  }
};

// Box and Muller's transform.
template <class W>
struct Normal {
  TT_HOST_DEVICE Two<W> operator()(Two<std::uint64_t> bits) const {
    const W radius = std::sqrt(-2 * std::log(W(1 - fraction<double>(bits.first, 53))));
    const W angle = W(2 * std::numbers::pi * fraction<double>(bits.second, 53));
    return {radius * std::cos(angle), radius * std::sin(angle)};
  }
};

template <class W>
struct Between {
  std::uint64_t low;
  std::uint64_t range;

  TT_HOST_DEVICE Two<W> operator()(Two<std::uint64_t> bits) const {
    return {W(low + (bits.first % range)), W(low + (bits.second % range))};
  }
};

template <class W, class Distribution, class Launch>
void draw(Distribution distribution, const Frame& frame, Launch& launch) {
  const Elements<W> y(frame.outputs[0]);
  const Index count = frame.outputs[0].count();
  const std::uint64_t seed = frame.seed;
  launch(counting(count - (count / 2)), 32, [=] TT_HOST_DEVICE(Offsets<1> at) {
    const Two<W> values = distribution(philox(seed, at[0]));
    y.set(2 * at[0], values.first);
    if ((2 * at[0]) + 1 < count) y.set((2 * at[0]) + 1, values.second);
  });
}

inline int uniform_digits(DType dtype) {
  return dtype == DType::kF64 ? 53 : dtype == DType::kF32 ? 24 : dtype == DType::kF16 ? 11 : 8;
}

template <class W, class Launch>
void compute(ops::Rand /*op*/, const Frame& frame, Launch& launch) {
  draw<W>(Uniform<W>{uniform_digits(frame.outputs[0].dtype)}, frame, launch);
}

template <class W, class Launch>
void compute(ops::Randn /*op*/, const Frame& frame, Launch& launch) {
  draw<W>(Normal<W>{}, frame, launch);
}

template <class W, class Launch>
void compute(ops::Randint /*op*/, const Frame& frame, Launch& launch) {
  const auto low = std::uint64_t(frame.integer(2));
  draw<W>(Between<W>{low, std::uint64_t(frame.integer(3)) - low}, frame, launch);
}

}  // namespace teletensor::kernels
