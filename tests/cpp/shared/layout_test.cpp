#include "shared/tensor/layout.h"

#include <random>
#include <set>

#include "tests/cpp/expect_error.h"

namespace teletensor::testing {

TEST(Layout, AgreesWithListingEveryElement) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    std::vector<std::int64_t> places = {0};
    for (unsigned rank = random() % 4; rank > 0; --rank) {
      sizes.push_back(random() % 4);
      strides.push_back(random() % 7);
      const std::vector<std::int64_t> before = std::exchange(places, {});
      for (std::int64_t i = 0; i < sizes.back(); ++i) {
        for (const std::int64_t place : before) places.push_back(place + (i * strides.back()));
      }
    }
    const std::set<std::int64_t> distinct(places.begin(), places.end());
    const std::uint64_t end = distinct.empty() ? 0 : *distinct.rbegin() + 1;
    const Layout layout(DType::kF32, sizes, strides);
    EXPECT_EQ(layout.extent_bytes(), 4 * end);
    EXPECT_EQ(layout.dense(), distinct.size() == places.size() && end == places.size());
    EXPECT_TRUE(layout.fits(3, 4 * (end + 3)));
    EXPECT_EQ(layout.fits(3, (4 * (end + 3)) - 1), end == 0);
  }
}

TEST(Layout, NothingOverflows) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  expect_error(ErrorKind::kValue, "overflow", [] { Layout(DType::kF32, {2}, {kHuge}); });
  expect_error(ErrorKind::kValue, "overflow", [] { Layout(DType::kU8, {kHuge, 4}, {0, 0}); });
  expect_error(ErrorKind::kValue, "negative", [] { Layout(DType::kU8, {2}, {-1}); });
  EXPECT_FALSE(Layout(DType::kF32, {1}, {1}).fits(kHuge, 16));
}

}  // namespace teletensor::testing
