// Bad arguments throw at the call, naming the op and the values. Bad values throw by the next wait.

#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using enum ErrorKind;

TT_ON_EACH_DEVICE(Refusals);

// Nothing has been sent, so the fixture's last wait finds no failure.
#define REFUSED(kind, message, ...) \
  expect_error(kind, message, [&] { static_cast<void>(__VA_ARGS__); })

TEST_P(Refusals, WrongShapes) {
  const Tensor x = ones({2, 3}, device);
  const Tensor image = ones({1, 4, 5, 5}, device);
  REFUSED(kValue, "add: the shapes [2, 3] and [2] don't broadcast", x + ones({2}, device));
  REFUSED(kValue, "matmul: inner sizes differ: [2, 3] x [2, 3]", matmul(x, x));
  REFUSED(kValue, "reshape: float32[2, 3] has 6 elements, which don't make [4, -1]",
          x.reshape({4, -1}));
  REFUSED(kValue, "reshape: the shape", x.reshape({-1, -1}));
  REFUSED(kValue, "expand: the shape [2, 3] doesn't broadcast to [4, 3]", x.expand({4, 3}));
  REFUSED(kValue, "concatenate: float32[2, 3] and float32[3, 2] may differ only along axis 0",
          concatenate({x, x.transpose()}));
  REFUSED(kValue, "concatenate: it needs at least one", concatenate({}));
  REFUSED(kValue, "full: the shape [-1] has a negative size", zeros({-1}, device));
  REFUSED(kValue, "from: float32[3] takes 12 bytes, but the values have 8", floats({1, 2}, {3}));
  REFUSED(kValue, "item: float32[2, 3] is not one number", x.item<float>());
  REFUSED(kValue, "max: axis 0 of float32[0] is empty", max(zeros({0}, device)));
  REFUSED(kValue, "topk: can't take 4 elements along axis 1", topk(x, 4));
  REFUSED(kValue, "layer_norm: the weight float32[2] doesn't match",
          layer_norm(x, ones({2}, device)));
  REFUSED(kValue, "attention: the queries float32[2, 3] and the keys float32[3, 2]",
          attention(x, x.transpose(), x));
  REFUSED(kValue, "conv: the weights [2, 3, 3, 3] in 1 groups take 3 channels",
          conv(image, ones({2, 3, 3, 3}, device)));
  REFUSED(kValue, "conv: a window of 7 is larger than the padded input of 5",
          conv(image, ones({2, 4, 7, 7}, device)));
  REFUSED(kValue, "conv: the stride [0, 0] must lie between 1",
          conv(image, ones({2, 4, 3, 3}, device), {}, {.stride = {0}}));
  REFUSED(kValue, "max_pool: float32[2, 3] is not [batch, channels]", max_pool(x, {2}));
  REFUSED(kValue, "avg_pool: the padding [2, 2] is more than half",
          avg_pool(image, {3}, {.padding = {2}}));
  REFUSED(kValue, "copy_from: the shape [2, 3] doesn't broadcast to [3]", x[0].copy_from(x));
  REFUSED(kValue, "is expanded along axis 0", x[0].expand({2, 3}).copy_from(1));
  REFUSED(kValue, "more than 12 axes", -ones({1}, device).reshape(Shape(13, 1)));
  REFUSED(kValue, "slice: the step can't be 0", x[Slice(0, 1, 0)]);
  REFUSED(kValue, "a tensor is undefined", x + Tensor());
}

TEST_P(Refusals, WrongAxes) {
  const Tensor x = ones({2, 3}, device);
  REFUSED(kIndex, "sum: float32[2, 3] has no axis 2", sum(x, 2));
  REFUSED(kIndex, "softmax: float32[2, 3] has no axis -3", softmax(x, -3));
  REFUSED(kValue, "sum: the axes [1, -1] name one twice", sum(x, {1, -1}));
  REFUSED(kValue, "permute: the axes [0, 0] name one twice", x.permute({0, 0}));
  REFUSED(kIndex, "index: an axis of size 2 has no index 2", x[2]);
  REFUSED(kIndex, "too many subscripts for float32[2, 3]", x[{0, 0, 0}]);
}

TEST_P(Refusals, WrongDTypes) {
  const Tensor x = ones({2, 2}, device);
  Tensor bytes = ones({2, 2}, device, DType::kU8);
  REFUSED(kType, "matmul: the dtypes of float32[2, 2] and float64[2, 2] differ",
          matmul(x, x.astype(DType::kF64)));
  REFUSED(kType, "bitwise_and: it needs an integer or bool dtype, not float32", x & x);
  REFUSED(kType, "softmax: it needs a float dtype, not uint8", softmax(bytes));
  REFUSED(kType, "gather: the indices must be integers, not float32[2, 2]", gather(x, 0, x));
  REFUSED(kType, "where: the condition must have bool, but is float32[2, 2]", where(x, x, x));
  REFUSED(kType, "add: no dtype holds both uint64 and int8",
          x.astype(DType::kU64) + x.astype(DType::kI8));
  REFUSED(kValue, "add: 300 does not fit in uint8", bytes + 300);
  REFUSED(kType, "/=: the result float32[2, 2] can't be stored in uint8[2, 2]", bytes /= 2);
  REFUSED(kType, "complex64", zeros({1}, device, DType::kC64));
  REFUSED(kType, "require_grad: uint8[2, 2] can't have a gradient", bytes.require_grad());
}

TEST_P(Refusals, MixedDevices) {
  const Tensor x = ones({2}, device);
  const Tensor other = ones({2}, Device::capture());
  REFUSED(kValue, "add: its tensors are on different devices, " + device.name() + " and capture:",
          x + other);
  REFUSED(kValue, "concatenate: its tensors are on different devices", concatenate({x, other}));
  REFUSED(kValue, "slice_assign: its tensors are on different devices",
          slice_assign(x, {Slice()}, other));
}

TEST_P(Refusals, SizesThatOverflow) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  const Tensor one = ones({1}, device);
  REFUSED(kValue, "overflow", zeros({kHuge, 4}, device));
  REFUSED(kValue, "overflow", zeros({kHuge}, device));
  REFUSED(kValue, "overflow", zeros({0, kHuge, kHuge}, device));
  REFUSED(kValue, "overflow", one.expand({kHuge, kHuge}));
  REFUSED(kValue, "overflow", concatenate({one.expand({kHuge}), one.expand({kHuge})}));
  REFUSED(kValue, "overflow", repeat(ones({4}, device), {kHuge}));
  REFUSED(kValue, "overflow", pad(one, {{INT64_MAX, 1}}));
  REFUSED(kValue, "overflow", one.expand({kHuge}).unfold(0, kHuge / 2, 1));
  REFUSED(
      kValue, "overflow",
      conv_transpose(ones({1, 1, 9}, device), ones({1, 1, 1}, device), {}, {.stride = {kHuge}}));
  REFUSED(kValue, "there is no range", arange(0, 1e300, 1, device));
  EXPECT_EQ(values_of(one[Slice(INT64_MIN, INT64_MAX, INT64_MAX)]), Floats{1});
  EXPECT_EQ(values_of(one[Slice(INT64_MAX, INT64_MIN, INT64_MIN)]), Floats{1});
}

TEST_P(Refusals, AnIndexOutOfRangeIsAnErrorAndHarmsNothing) {
  const Tensor table = floats({1, 2, 3, 4}, {2, 2});
  for (const std::int64_t bad : {std::int64_t{2}, std::int64_t{-1}, INT64_MAX, INT64_MIN}) {
    const Tensor indices = integers({0, bad});
    const std::string message = concat("an axis of size 2 has no index ", bad);
    REFUSED(kIndex, message, values_of(embedding(table, indices)));
    REFUSED(kIndex, message, values_of(select(table, 1, indices)));
    REFUSED(kIndex, message, values_of(select_assign(table, 0, indices, table, Combine::kAdd)));
    REFUSED(kIndex, message, values_of(scatter(table[0], 0, indices, table[1])));
    REFUSED(kIndex, message, values_of(nn::cross_entropy(table, indices)));
  }
  REFUSED(kIndex, "an axis of size 0 has no index 0",
          values_of(select(zeros({0, 2}, device), 0, integers({0}))));
  EXPECT_EQ(values_of(table), (Floats{1, 2, 3, 4}));
}

TEST_P(Refusals, AnIntegerDividedByZeroIsAnError) {
  REFUSED(kValue, "floor_divide: an integer is divided by 0",
          values_of(floor_divide(integers({1, 2}), integers({1, 0}))));
  REFUSED(kValue, "remainder: an integer is divided by 0", values_of(integers({1}) % 0));
}

TEST_P(Refusals, MoreMemoryThanExists) {
  try {
    zeros({std::int64_t{1} << 58}, device)[0].item<float>();
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kOutOfMemory) << error.what();
    EXPECT_EQ(error.retry(), Retry::kLater);
  }
}

TEST(DeviceNames, AreTakenAsTypedOrRefused) {
  REFUSED(kValue, "write cpu, cuda:N or rocm:N", Device::libtorch("gpu"));
  REFUSED(kValue, "only letters, digits and _", Device::plugin("../evil"));
  REFUSED(kUnsupported, "can't load the abacus backend", Device::plugin(" ABACUS\r\n"));
  REFUSED(kBadLink, "teletensor://", Device::remote("gpu-box:7447"));
  REFUSED(kValue, "has no device 9", Device::remote(shared_server().link(), {.index = 9}));
  EXPECT_EQ(Device::remote(" \"" + shared_server().link() + "\"\r\n"), device_named("Remote"));
}

}  // namespace
}  // namespace teletensor::testing
