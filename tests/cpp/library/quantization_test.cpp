#include <cmath>

#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using enum QuantFormat;

TT_ON_EACH_DEVICE(Quantization);

TEST_P(Quantization, CodesArePackedFromTheLowBitsUp) {
  const QuantizedParts nibbles =
      quantized_parts(quantize(floats({14, -2, 4, -14, 1}), {kInt4Restricted, 4}));
  EXPECT_EQ(nibbles.packed.to_vector<int>(), (std::vector{0xf7, 0x92, 0x07}));
  EXPECT_EQ(values_of(nibbles.scales), (Floats{2, 1 / 7.F}));
  const QuantizedParts pairs = quantized_parts(quantize(floats({-3, 0, 3, -2}), {kInt2}));
  EXPECT_EQ(pairs.packed.to_vector<int>(), std::vector{0b11'01'00'10});
  EXPECT_EQ(values_of(pairs.scales), Floats{2});
}

TEST_P(Quantization, ZerosStayZerosAndNanSpoilsOnlyItsBlock) {
  const Tensor restored =
      dequantize(quantize(floats({0, 0, NAN, 1, 127, -3}), {kInt8Restricted, 2}));
  EXPECT_EQ(values_of(mask_fill(restored, isnan(restored), 99)), (Floats{0, 0, 99, 99, 127, -3}));
}

TEST_P(Quantization, AnyViewHasTheValuesOfThatViewOfTheFloats) {
  Generator random(5);
  const auto between = [&](int low, int high) {
    return low + int(random.next() % (high - low + 1));
  };
  for (int round = 0; round < 90; ++round) {
    const QuantScheme scheme{QuantFormat(round % 9),
                             std::array{0, 1, 3, 4, 8, 16, 500}[between(0, 6)]};
    const Slice rows(between(0, 2), between(2, 6), between(1, 2));
    const Slice columns = between(0, 3) == 0 ? Slice({}, {}, -1)
                                             : Slice(4 * between(0, 1) + between(0, 3) / 3,
                                                     4 * between(2, 4), 1 + between(0, 3) / 3);
    const bool transposed = between(0, 2) == 0;
    const auto view = [&](const Tensor& x) {
      const Tensor part = x.reshape({6, 16})[{rows, columns}];
      return transposed ? part.transpose() : part;
    };
    SCOPED_TRACE(round);
    const Tensor quantized = quantize(randn({96}, device), scheme);
    const Floats expected = values_of(view(dequantize(quantized)));
    const Tensor part = view(quantized);
    for (const Tensor& same : {part, part.flatten(), part.clone(),
                               from_quantized_parts(quantized_parts(part), part.shape())}) {
      EXPECT_TRUE(same.is_quantized());
      EXPECT_EQ(values_of(same), expected);
    }
  }
}

TEST_P(Quantization, AnAlignedSliceKeepsItsBlocksWhenItIsRepacked) {
  const Tensor quantized = quantize(randn({4, 32}, device), {kInt4, 8});
  EXPECT_EQ(quantized_parts(quantized[{Slice(1, 3), Slice(8, 24)}]).scheme.block_size, 8);
}

TEST_P(Quantization, MatmulTakesEitherSideAndPassesGradients) {
  const Tensor weight = floats({1, -2, 6, 0.5, 3, 4}, {2, 3}).require_grad();
  const Tensor quantized = quantize(weight, {kE2M1});
  const Tensor x = floats({1, 10, 100}, {1, 3}).require_grad();
  const Tensor y = linear(x, quantized);
  EXPECT_EQ(values_of(y), (Floats{581, 430.5}));
  EXPECT_EQ(values_of(matmul(quantized, quantized.transpose())), (Floats{41, 18.5, 18.5, 25.25}));
  const auto gradients = sum(y).backward();
  EXPECT_EQ(values_of(gradients[x]), (Floats{1.5, 1, 10}));
  EXPECT_EQ(values_of(gradients[weight]), (Floats{1, 10, 100, 1, 10, 100}));
}

TEST_P(Quantization, Refusals) {
  const Tensor quantized = quantize(ones({4}, device), {});
  expect_error(ErrorKind::kType, "add: it can't take quantized float32[4]; dequantize it first",
               [&] { quantized + 1; });
  expect_error(ErrorKind::kType, "dequantize it first", [&] { quantized.copy_from(0); });
  expect_error(ErrorKind::kType, "is not quantized", [&] { dequantize(ones({4}, device)); });
  expect_error(ErrorKind::kType, "it needs a float dtype", [&] { quantize(integers({1}), {}); });
  expect_error(ErrorKind::kValue, "the block size -1 is negative",
               [&] { quantize(floats({1}), {kInt8, -1}); });
  expect_error(ErrorKind::kValue, "needs uint8[5], not uint8[4]",
               [&] { from_quantized_parts(quantized_parts(quantized), {5}); });
}

}  // namespace
}  // namespace teletensor::testing
