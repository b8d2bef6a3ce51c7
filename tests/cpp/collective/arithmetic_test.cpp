#include "shared/collective/arithmetic.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

using enum collective::Reduction;

template <class T>
T combined(DType dtype, collective::Reduction reduction, T left, T right) {
  collective::combine(dtype, reduction, reinterpret_cast<char*>(&left),
                      reinterpret_cast<char*>(&left), reinterpret_cast<char*>(&right), 1);
  return left;
}

TEST(Reductions, HalvesAddInFloatAndRoundOnceToEven) {
  // 2048 + 1 and 2048 + 3 lie halfway between float16 values, and 256 + 1 and 256 + 3 in bfloat16.
  EXPECT_EQ(combined<std::uint16_t>(DType::kF16, kSum, 0x6800, 0x3c00), 0x6800);
  EXPECT_EQ(combined<std::uint16_t>(DType::kF16, kSum, 0x6800, 0x4200), 0x6802);
  EXPECT_EQ(combined<std::uint16_t>(DType::kBF16, kSum, 0x4380, 0x3f80), 0x4380);
  EXPECT_EQ(combined<std::uint16_t>(DType::kBF16, kSum, 0x4380, 0x4040), 0x4382);
}

TEST(Reductions, NanWinsFromEitherSide) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  for (const auto reduction : {kMin, kMax}) {
    EXPECT_TRUE(std::isnan(combined(DType::kF32, reduction, kNan, 1.0F)));
    EXPECT_TRUE(std::isnan(combined(DType::kF32, reduction, 1.0F, kNan)));
  }
}

TEST(Reductions, IntegersWrapAndBooleansStayBooleans) {
  EXPECT_EQ(combined<std::int32_t>(DType::kI32, kSum, INT32_MAX, 1), INT32_MIN);
  EXPECT_EQ(combined<std::uint16_t>(DType::kU16, kProduct, 65535, 65535), 1);
  EXPECT_EQ(combined<std::int8_t>(DType::kI8, kMin, -3, 2), -3);
  EXPECT_EQ(combined<std::uint8_t>(DType::kBool, kSum, 1, 1), 1);
  EXPECT_EQ(combined<std::uint8_t>(DType::kBool, kXor, 2, 1), 0);
}

TEST(Reductions, ThoseWithNoMeaningAreRefused) {
  expect_error(ErrorKind::kType, "Mean needs floats", [] { check_reducible(DType::kI32, kMean); });
  expect_error(ErrorKind::kType, "And needs integers", [] { check_reducible(DType::kF32, kAnd); });
  expect_error(ErrorKind::kType, "not float8_e4m3", [] { check_reducible(DType::kF8E4M3, kSum); });
}

}  // namespace
}  // namespace teletensor::testing
