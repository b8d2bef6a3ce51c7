#include "shared/backends/libtorch/settings.h"

#include <gtest/gtest.h>

namespace teletensor::libtorch {
namespace {

TEST(TorchSettings, EachReachesATenOnItsOwnAndReadsBack) {
  const std::uint32_t before = current_settings(true);
  EXPECT_EQ(before, kTf32Convolution) << "PyTorch's defaults";
  for (std::uint32_t setting = kNoFlashAttention; setting <= kExactBF16Sums; setting *= 2) {
    apply_settings(setting);
    EXPECT_EQ(current_settings(true), setting);
    EXPECT_EQ(current_settings(false), setting <= kNoMathAttention ? setting : 0);
    EXPECT_EQ(at::globalContext().allowTF32CuBLAS(), setting == kTf32Matmul);
    EXPECT_EQ(at::globalContext().allowTF32CuDNN(), setting == kTf32Convolution);
  }
  apply_settings(before);
}

}  // namespace
}  // namespace teletensor::libtorch
