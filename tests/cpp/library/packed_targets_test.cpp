// The cpu backend's packed loops on each instruction set that this processor has, against
// arithmetic in double. The other suites see only the best one.

#include "shared/backends/cpu/targets.h"
// This comes after it.
#include <hwy/targets.h>

#include <random>

#include "shared/ops/core/packed.h"
#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

class PackedTargets : public ::testing::Test {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Whole numbers below `limit`.
  std::vector<int> draw(std::int64_t count, int limit) {
    std::vector<int> numbers(count);
    for (int& number : numbers) number = int(random() % limit);
    return numbers;
  }

  Floats draw_floats(std::int64_t count, float lowest) {
    Floats values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(lowest, 1)(random);
    return values;
  }

  // `values` is the weight as [outputs, inputs]. Every number of rows that is multiplied directly
  // takes a different mix of loops.
  void check(const PackedTensor& weight, const Floats& values) {
    constexpr std::int64_t kRows = 8;
    const std::int64_t outputs = weight.shape()[0];
    const std::int64_t inputs = weight.shape()[1];
    const Floats x = draw_floats(kRows * inputs, -1);
    std::vector<double> expected(kRows * outputs);
    for (std::int64_t i = 0; i < kRows * outputs; ++i) {
      const float* const row = &x[i / outputs * inputs];
      const float* const levels = &values[i % outputs * inputs];
      for (std::int64_t k = 0; k < inputs; ++k) expected[i] += double(row[k]) * levels[k];
    }
    const Tensor all = Tensor::from(x, {kRows, inputs}, cpu);
    // The best comes first, since the backend's other loops keep to the one that they first meet.
    for (const std::int64_t target : targets) {
      SCOPED_TRACE(hwy::TargetName(target));
      hwy::SetSupportedTargetsForTest(target);
      EXPECT_TRUE(values_of(dequantize(weight)) == values);
      ASSERT_TRUE(hwy::GetChosenTarget().IsInitialized()) << "the backend has its own Highway";
      for (std::int64_t rows = 1; rows <= kRows; ++rows) {
        const Floats product = values_of(linear(all.slice(0, Slice(0, rows)), weight));
        // A level in 16 bits, or an input in 8, would be hundreds of times further off.
        const double tolerance = 1e-6 * std::sqrt(double(inputs));
        for (std::int64_t i = 0; i < rows * outputs; ++i)
          ASSERT_NEAR(product[i], expected[i], tolerance) << "element " << i << " of " << rows;
      }
    }
  }

  void check_nf4(std::int64_t outputs, std::int64_t inputs, std::int64_t block,
                 std::int64_t offset) {
    const std::int64_t end = offset + (outputs * inputs);
    const std::vector<int> codes = draw(end, 16);
    const Floats absmax = draw_floats((end + block - 1) / block, 0);
    std::vector<std::uint8_t> bytes;
    for (std::int64_t i = 0; i < end; i += 2) bytes.push_back((16 * codes[i]) + codes[i + 1]);
    Floats values;
    for (std::int64_t i = offset; i < end; ++i)
      values.push_back(ops::kNf4Levels[codes[i]] * absmax[i / block]);
    check({{.shape = {outputs, inputs}, .block_size = block, .offset = offset},
           {Tensor::from(bytes, cpu), Tensor::from(absmax, cpu)}},
          values);
  }

  Tensor awq_words(const std::vector<int>& codes, std::int64_t outputs) const {
    constexpr int kNibbleOfColumn[8] = {0, 4, 1, 5, 2, 6, 3, 7};
    std::vector<std::int32_t> words(codes.size() / 8);
    for (std::size_t i = 0; i < codes.size(); ++i)
      words[i / 8] |= std::int32_t(unsigned(codes[i]) << (4 * kNibbleOfColumn[i % 8]));
    return Tensor::from(words, {std::ssize(codes) / outputs, outputs / 8}, cpu);
  }

  void check_awq(std::int64_t outputs, std::int64_t groups, std::int64_t group) {
    const std::vector<int> codes = draw(groups * group * outputs, 16);
    const std::vector<int> zeros = draw(groups * outputs, 16);
    Floats scales = draw_floats(groups * outputs, 0);
    for (float& scale : scales) scale /= 16;
    Floats values;
    for (std::int64_t output = 0; output < outputs; ++output) {
      for (std::int64_t k = 0; k < groups * group; ++k) {
        const std::int64_t at = (k / group * outputs) + output;
        values.push_back(float(codes[(k * outputs) + output] - zeros[at]) * scales[at]);
      }
    }
    check(PackedTensor::awq(awq_words(codes, outputs), awq_words(zeros, outputs),
                            Tensor::from(scales, {groups, outputs}, cpu)),
          values);
  }

  const std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  const Device cpu = Device::cpu();
  std::mt19937 random{0};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(PackedTargets, Nf4AgreesWithArithmetic) {
  check_nf4(1, 32, 32, 0);
  check_nf4(19, 96, 64, 0);  // Blocks straddle the outputs.
  check_nf4(9, 256, 128, 32);
  // More inputs than the first cache is trusted with, in spans of either length.
  check_nf4(21, 4096 + 64, 64, 0);
  check_nf4(3, 4096 + 96, 32, 0);
}

TEST_F(PackedTargets, AwqAgreesWithArithmetic) {
  check_awq(8, 1, 1);
  check_awq(8 * 37, 2, 128);
  check_awq(8 * 16, 3, 13);
  check_awq(8 * 1061, 2, 9);  // More outputs than the first cache is trusted with.
}

}  // namespace
}  // namespace teletensor::testing
