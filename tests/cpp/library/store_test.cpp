#include <numeric>

#include "tests/cpp/library/groups.h"

namespace teletensor::testing {
namespace {

using enum ErrorKind;

// One for each backend that a server has, since they move bytes in different ways.
class Store : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { TT_SKIP_WITHOUT_GPU(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(, Store,
                         ::testing::Values("OneSession", "CudaSessions", "RocmSessions",
                                           "WgpuSessions"),
                         [](const auto& test) { return test.param; });

TEST_P(Store, AnotherDeviceLoadsWhatWasSaved) {
  constexpr std::int64_t kCount = 700'001;  // It takes several blocks, and ends within one.
  const Devices devices = devices_in(GetParam(), 2);
  const Tensor matrix = Tensor::from(Floats{1, 2, 3, 4, 5, 6}, devices[0]).reshape({2, 3});
  store::save("a/name",
              {{"long", arange(0, kCount, 1, devices[0], DType::kI32)},
               {"matrix", matrix},
               {"tied", matrix},
               {"turned", matrix.transpose(0, 1)},
               {"local", Tensor::from(Floats{7, 8}, Device::host())},
               {"empty", zeros({0, 2}, devices[0])}},
              devices[0], {{"step", "12"}});
  devices[0].synchronize();

  Metadata metadata;
  const TensorsByName loaded = store::load("a/name", devices[1], &metadata);
  EXPECT_EQ(metadata, (Metadata{{"step", "12"}}));
  EXPECT_EQ(values_of(loaded.at("tied")), (Floats{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(values_of(loaded.at("turned")), (Floats{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(values_of(loaded.at("local")), (Floats{7, 8}));
  EXPECT_EQ(loaded.at("empty").shape(), (Shape{0, 2}));
  std::vector<std::int32_t> expected(kCount);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(loaded.at("long").to_vector<std::int32_t>(), expected);

  EXPECT_EQ(std::ranges::count(store::list(devices[1]), "a/name", &store::EntryInfo::name), 1);
  expect_error(kValue, "the nearest", [&] { store::load("a/nam", devices[1]); });
  store::remove("a/name", devices[1]);
  expect_error(kValue, "no such entry", [&] { store::load("a/name", devices[1]); });
}

TEST(StoreOfNoServer, IsRefused) {
  expect_error(kValue, "not a Remote device", [] { store::list(Device::host()); });
}

}  // namespace
}  // namespace teletensor::testing
