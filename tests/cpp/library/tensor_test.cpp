// The inputs that break tensor libraries, changes in place, readbacks and printing.

#include <dlpack/dlpack.h>

#include <cmath>

#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

TT_ON_EACH_DEVICE(Tensors);

TEST_P(Tensors, AnEmptyPartAddsNothingToAConcatenation) {
  const Tensor joined = concatenate({floats({1, 2, 3, 4, 5, 6}, {2, 3}), zeros({2, 0}, device)}, 1);
  EXPECT_EQ(joined.shape(), (Shape{2, 3}));
  EXPECT_EQ(values_of(joined), (Floats{1, 2, 3, 4, 5, 6}));
}

TEST_P(Tensors, AnEmptyOneUploadsBroadcastsAndHasAGradient) {
  const Tensor empty = floats({}, {2, 0}).require_grad();
  const Tensor column = ones({2, 1}, device).require_grad();
  const Tensor total = empty + column;
  EXPECT_EQ(total.shape(), (Shape{2, 0}));
  EXPECT_EQ(values_of(total), Floats());
  const auto gradients = sum(total).backward();
  EXPECT_EQ(gradients[empty].shape(), (Shape{2, 0}));
  EXPECT_EQ(values_of(gradients[column]), (Floats{0, 0}));
}

TEST_P(Tensors, ATransposeSumsAlongItsOwnAxes) {
  EXPECT_EQ(values_of(sum(floats({1, 2, 3, 4, 5, 6}, {2, 3}).transpose(), 1)), (Floats{5, 7, 9}));
}

TEST_P(Tensors, NanWinsExtremesAndSurvivesActivations) {
  const Tensor x = floats({1, NAN, 3});
  EXPECT_TRUE(std::isnan(max(x).item<float>()));
  EXPECT_EQ(argmax(x).item<int>(), 1);
  for (const Tensor& y : {relu(x), clamp(x, 0, 2), gelu(x)})
    EXPECT_EQ(isnan(y).to_vector<bool>(), (std::vector{false, true, false}));
}

TEST_P(Tensors, AChangeThroughATransposedViewChangesTheBase) {
  const Tensor base = floats({1, 2, 3, 4, 5, 6}, {2, 3});
  Tensor view = base.transpose();
  view *= floats({10, 100});
  view[2] -= 1;
  EXPECT_EQ(values_of(base), (Floats{10, 20, 29, 400, 500, 599}));
}

TEST_P(Tensors, AStridedCopyFromAnotherDeviceLeavesTheGapsAlone) {
  const Tensor base = zeros({8}, Device::host());
  base[Slice({}, {}, 2)].copy_from(arange(8, device)[Slice({}, {}, 2)]);
  EXPECT_EQ(values_of(base), (Floats{0, 0, 2, 0, 4, 0, 6, 0}));
}

TEST_P(Tensors, ACopyBetweenOverlappingViewsReadsTheOldValues) {
  const Tensor x = floats({1, 2, 3, 4});
  x[Slice(1, {})].copy_from(x[Slice({}, -1)]);
  EXPECT_EQ(values_of(x), (Floats{1, 1, 2, 3}));
}

TEST_P(Tensors, AnUploadTakesTheValuesAtTheCall) {
  std::vector<std::int64_t> values(std::size_t{5} << 20, 7);
  const Tensor x = integers(values);
  std::ranges::fill(values, 0);
  EXPECT_EQ(sum(x).item<std::int64_t>(), 7 * std::ssize(values));
}

TEST_P(Tensors, AFutureHasTheValuesAtTheCall) {
  constexpr int kCount = 10 << 20;  // More than the credit of a connection.
  Tensor x = arange(kCount, device, DType::kI32);
  auto future = x.to_vector_async<int>();
  x.copy_from(0);
  x = {};
  const std::vector<int> values = future.get();
  EXPECT_EQ(values[12345], 12345);
  EXPECT_EQ(values.back(), kCount - 1);
  EXPECT_EQ((floats({1, 0}) > 0).to_vector_async<bool>().get(), (std::vector{true, false}));
  EXPECT_EQ(floats({}).to_vector_async<float>().get(), Floats());
}

TEST_P(Tensors, Uint64KeepsItsTopBit) {
  using Big = std::vector<std::uint64_t>;
  constexpr std::uint64_t kTop = std::uint64_t{1} << 63;
  const Tensor x = Tensor::from(Big{UINT64_MAX, kTop, 5}, device);
  EXPECT_EQ((x + 2).to_vector<std::uint64_t>(), (Big{1, kTop + 2, 7}));
  EXPECT_EQ(floor_divide(x, kTop).to_vector<std::uint64_t>(), (Big{1, 1, 0}));
  EXPECT_EQ(right_shift(x, 62).to_vector<std::uint64_t>(), (Big{3, 2, 0}));
  EXPECT_EQ(sort(x).values.to_vector<std::uint64_t>(), (Big{5, kTop, UINT64_MAX}));
  EXPECT_EQ(max(x).item<std::uint64_t>(), UINT64_MAX);
  EXPECT_EQ(sum(x).item<std::uint64_t>(), kTop + 4);
  EXPECT_EQ(x.to_vector<double>(), (std::vector{0x1p64, 0x1p63, 5.0}));
  EXPECT_EQ(full({}, UINT64_MAX, device, DType::kU64).item<std::uint64_t>(), UINT64_MAX);
}

TEST_P(Tensors, TheLowestIntegerWrapsRatherThanTraps) {
  const Tensor lowest = integers({INT64_MIN});
  for (const Tensor& same : {floor_divide(lowest, -1), -lowest, abs(lowest), lowest * -1})
    EXPECT_EQ(same.item<std::int64_t>(), INT64_MIN);
  EXPECT_EQ((lowest % -1).item<int>(), 0);
}

TEST_P(Tensors, ANumberKeepsItsPrecisionInArithmeticButNotInAComparison) {
  const Tensor half = full({1}, 0.1, device, DType::kF16);
  EXPECT_TRUE((half == 0.1).item<bool>());
  EXPECT_NEAR((half * 1e5).item<float>(), 1e4, 10);
}

TEST_P(Tensors, ALongSumDoesNotStall) {
  const Tensor all_ones = ones({}, device).expand({1 << 25});
  EXPECT_EQ(sum(all_ones).item<int>(), 1 << 25);
}

TEST_P(Tensors, ThousandsOfPartsConcatenate) {
  const std::vector<Tensor> parts = split(arange(3000, device), 1);
  EXPECT_TRUE(all(concatenate(parts) == arange(3000, device)).item<bool>());
}

TEST_P(Tensors, OneSeedGivesTheSameNumbersAsOnTheHost) {
  const auto draws = [](const Device& where) {
    manual_seed(7);
    return values_of(
        concatenate({rand({5}, where), rand({5}, where), dropout(ones({40}, where), 0.5)}));
  };
  const Floats found = draws(device);
  EXPECT_EQ(found, draws(Device::host()));
  EXPECT_NE(found[0], found[5]);
}

TEST_P(Tensors, RandomNumbersHaveTheirDistributions) {
  Generator generator(1);
  const Tensor normal = randn({100000}, device, DType::kF32, generator);
  EXPECT_NEAR(mean(normal).item<float>(), 0, 0.02);
  EXPECT_NEAR(var(normal).item<float>(), 1, 0.02);
  EXPECT_LT(max(rand({100000}, device, DType::kBF16, generator)).item<float>(), 1);
  const Tensor kept = dropout(ones({100000}, device), 0.2, generator);
  EXPECT_NEAR(sum(kept == 0).item<int>(), 20000, 600);
  EXPECT_EQ(max(kept).item<float>(), 1.25);
}

TEST_P(Tensors, PrintingShowsTheEdgesInOneRoundTrip) {
  const Tensor large = arange(2000, device).reshape({2, 1000});
  const std::uint64_t before = device.stats().round_trips;
  EXPECT_EQ(concat(large),
            "tensor([[   0,    1,    2, ...,  997,  998,  999],\n"
            "        [1000, 1001, 1002, ..., 1997, 1998, 1999]], int64[2, 1000] on " +
                device.name() + ")");
  EXPECT_EQ(device.stats().round_trips - before, device.kind() == DeviceKind::kRemote ? 1U : 0U);
}

TEST(Printing, ShowsEachKind) {
  const Device host = Device::host();
  EXPECT_EQ(concat(full({}, 0.25, host).require_grad()),
            "tensor(0.25, float32[] on host, requires_grad)");
  EXPECT_EQ(concat(arange(2, host) > 0), "tensor([false,  true], bool[2] on host)");
  EXPECT_EQ(concat(zeros({2, 0}, host)), "tensor(float32[2, 0] on host)");
  EXPECT_EQ(concat(quantize(ones({1}, host), {QuantFormat::kE2M1})),
            "tensor([1], quantized float32[1] on host)");
  EXPECT_EQ(concat(Tensor()), "tensor(undefined)");
}

TEST(Tensor, OffsetsPast32BitsAreReached) {
  constexpr std::int64_t kFar = (std::int64_t{1} << 32) + 5;
  // Untouched pages take no memory.
  const std::unique_ptr<std::uint8_t, decltype(&std::free)> memory(
      static_cast<std::uint8_t*>(std::calloc(kFar + 1, 1)), std::free);
  if (!memory) GTEST_SKIP() << "no address space";
  memory.get()[kFar] = 9;
  std::int64_t size = kFar + 1;
  DLManagedTensorVersioned managed{
      .version = {1, 0}, .dl_tensor = {memory.get(), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &size}};
  for (const std::string& name : device_names()) {
    if (name != "Host" && name != "Cpu") continue;
    const Tensor x = from_dlpack(&managed, device_named(name));
    EXPECT_EQ(values_of(x[Slice({}, {}, kFar)] + 1), (Floats{1, 10}));
    EXPECT_EQ(gather(x, 0, full({1}, kFar, x.device(), DType::kI64)).item<int>(), 9);
  }
}

TEST(Dlpack, CopiesWhatItCannotShareAndAlwaysCallsTheDeleter) {
  std::array<float, 3> data = {1, 2, 3};
  std::int64_t size = 3;
  std::int64_t stride = -1;
  int deleted = 0;
  DLManagedTensorVersioned managed{
      {1, 0},
      &deleted,
      [](DLManagedTensorVersioned* self) { ++*static_cast<int*>(self->manager_ctx); },
      0,
      {data.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, &stride, 8}};
  EXPECT_EQ(values_of(from_dlpack(&managed, Device::host())), (Floats{3, 2, 1}));
  stride = 1;
  managed.dl_tensor.byte_offset = 0;
  managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  from_dlpack(&managed, Device::host()).copy_from(0);
  EXPECT_EQ(data[0], 1);
  managed.dl_tensor.dtype.code = kDLComplex;
  expect_error(ErrorKind::kType, "no dtype", [&] { from_dlpack(&managed, Device::host()); });
  managed.dl_tensor.device.device_type = kDLCUDA;
  expect_error(ErrorKind::kValue, "not in host memory",
               [&] { from_dlpack(&managed, Device::host()); });
  EXPECT_EQ(deleted, 4);
  expect_error(ErrorKind::kValue, "move it to Device::host()",
               [&] { to_dlpack(ones({1}, device_named("Remote"))); });
}

}  // namespace
}  // namespace teletensor::testing
