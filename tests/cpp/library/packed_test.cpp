#include "tests/cpp/library/variants.h"

namespace teletensor::testing {
namespace {

using enum ErrorKind;

TT_ON_EACH_DEVICE(Packed);

TEST_P(Packed, AwqColumnsZeroToSevenPackTo75316420) {
  const PackedTensor weight = PackedTensor::awq(
      Tensor::from<std::int32_t>({0x75316420}, {1, 1}, device),
      Tensor::from<std::int32_t>({0x11111111}, {1, 1}, device), full({1, 8}, 0.5, device));
  EXPECT_EQ(weight.shape(), (Shape{8, 1}));
  EXPECT_EQ(values_of(dequantize(weight)), (Floats{-0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3}));
}

TEST_P(Packed, Nf4HasItsHighNibbleFirst) {
  const PackedTensor weight =
      PackedTensor::quantize_nf4(floats({3, -3, 0, 0, 0, 0, -5}, {1, 7}), 2);
  EXPECT_EQ(weight.parts().codes.to_vector<int>(), (std::vector{0xf0, 0x77, 0x77, 0x07}));
  EXPECT_EQ(values_of(weight.parts().scales), (Floats{3, 0, 0, 5}));
  EXPECT_EQ(values_of(dequantize(weight)), (Floats{3, -3, 0, 0, 0, 0, -5}));
}

TEST_P(Packed, AnNf4WindowIsExactWhereverItStarts) {
  const PackedTensor all = PackedTensor::quantize_nf4(randn({6, 3, 7}, device), 16);
  const Tensor values = dequantize(all);
  const Tensor x = randn({2, 7}, device);
  for (std::int64_t first = 0; first < 6; ++first) {
    const PackedTensor window = all.narrow(first, 6 - first).to_device(Device::host());
    EXPECT_EQ(window.layout().offset, first * 21 % 16);
    EXPECT_EQ(values_of(dequantize(window)), values_of(values[Slice(first, {})]));
    EXPECT_LT(max(abs(linear(x, all[first]) - linear(x, values[first]))).item<float>(), 1e-5);
  }
  EXPECT_EQ(dequantize(all.narrow(3, 0)).shape(), (Shape{0, 3, 7}));
}

TEST_P(Packed, AStackHasItsMatricesValues) {
  for (const char* const variant : {"Awq", "Nf4"}) {
    const PackedTensor all =
        std::get<nn::PackedParameter>(experts_of(variant, sharding::Ownership({0, 3}), 0).gate.base)
            .value()
            .to_device(device);
    EXPECT_EQ(values_of(dequantize(PackedTensor::stack({all[-1], all[0]}))),
              values_of(stack({dequantize(all[2]), dequantize(all)[0]})));
  }
}

TEST_P(Packed, AProductNeverHoldsTheWholeWeightInFloat) {
  constexpr std::int64_t kFloatBytes = std::int64_t{1024} * 512 * 4;
  const PackedTensor weight(
      {.shape = {1024, 512}},
      {full({1024 * 512 / 2}, 0xff, device, DType::kU8), ones({1024 * 512 / 64}, device)});
  for (const std::int64_t rows : {1, 9}) {
    const Tensor x = ones({rows, 512}, device).require_grad();
    device.reset_peak_memory();
    const std::uint64_t before = device.stats().memory_bytes;
    EXPECT_EQ(values_of(sum(linear(x, weight)).backward()[x]), Floats(rows * 512, 1024));
    EXPECT_LT(device.stats().peak_memory_bytes - before, kFloatBytes / 4);
  }
}

TEST(PackedRefusals, EachNamesItsCause) {
  const Device host = Device::host();
  const auto words = [&](const Shape& shape) { return zeros(shape, host, DType::kI32); };
  const auto refused = [](std::string_view why, const auto& action) {
    expect_error(kValue, why, action);
  };
  refused("10 inputs don't divide into the 3 groups",
          [&] { PackedTensor::awq(words({10, 1}), words({3, 1}), ones({3, 8}, host)); });
  refused("the group size 4 doesn't divide the weight's 10 inputs", [&] {
    PackedTensor({PackedFormat::kAwq, {8, 10}, DType::kF32, 4},
                 {words({10, 1}), ones({2, 8}, host), words({2, 1})});
  });
  refused("GEMM layout",
          [&] { PackedTensor::awq(words({16, 2}), words({16, 1}), ones({16, 8}, host)); });
  refused("needs qzeros of int32[2, 1], not int32[1, 1]",
          [&] { PackedTensor::awq(words({8, 1}), words({1, 1}), ones({2, 8}, host)); });
  const PackedTensor awq = PackedTensor::awq(words({4, 2}), words({1, 2}), ones({1, 16}, host));
  refused("multiples of 8", [&] { awq.narrow(4, 8); });
  expect_error(kIndex, "has no 16 items from 8 on", [&] { awq.narrow(8, 16); });
  refused("doesn't fit the packed weight [16, 4]", [&] { linear(ones({5}, host), awq); });

  const PackedTensor nf4 = PackedTensor::quantize_nf4(ones({3, 5}, host), 4);
  refused("block size 3 is not positive and even",
          [&] { PackedTensor::quantize_nf4(ones({3, 5}, host), 3); });
  refused("blocks of 4 don't divide a matrix of [3, 5]", [&] { PackedTensor::stack({nf4, nf4}); });
  refused("matrix 1 differs", [&] { PackedTensor::stack({awq, nf4}); });
  refused("needs absmax of float32[2]",
          [&] { PackedTensor({.shape = {3, 5}, .block_size = 8}, nf4.parts()); });
  refused("offset 4 is not within a block",
          [&] { PackedTensor({.shape = {3, 5}, .block_size = 4, .offset = 4}, nf4.parts()); });

  const Tensor any = zeros({1}, host, DType::kU8);
  const auto load = [&](std::string_view why, const std::vector<std::string>& names) {
    TensorsByName file;
    for (const std::string& name : names) file["mlp." + name] = any;
    refused(why, [&] { PackedTensor::load(file, "mlp"); });
  };
  load("name the layer", {});
  load("it is not packed", {"weight"});
  load("it is GPTQ", {"qweight", "g_idx"});
  load("it is FP4", {"weight.quant_state.bitsandbytes__fp4"});
  load("there is no 'mlp.scales'", {"qweight", "qzeros"});
  load("its quant_state is damaged", {"weight.quant_state.bitsandbytes__nf4", "weight.quant_map"});
}

}  // namespace
}  // namespace teletensor::testing
