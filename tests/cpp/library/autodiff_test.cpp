#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using autodiff::Context;

TT_ON_EACH_DEVICE(Autodiff);

TEST_P(Autodiff, GradientsOfSeveralUsesAddUp) {
  const Tensor x = floats({2, 3}).require_grad();
  const Tensor y = x * x;
  Tensor loss = sum(y * x);
  loss += sum(y);
  EXPECT_EQ(values_of(loss.backward()[x]), (Floats{16, 33}));  // 3x^2 + 2x
}

TEST_P(Autodiff, DetachAndNoGradCutTheGraph) {
  const Tensor x = floats({2}).require_grad();
  const Tensor constant = [&] {
    const autodiff::NoGrad unrecorded;
    return x * 5;
  }();
  EXPECT_FALSE(constant.requires_grad());
  EXPECT_EQ((x * x.detach() * constant).backward()[x].item<float>(), 20);
  expect_error(ErrorKind::kValue, "depends on no tensor that requires a gradient",
               [&] { constant.backward(); });
}

TEST_P(Autodiff, ASeedWeighsTheResult) {
  const Tensor x = floats({1, 2}).require_grad();
  expect_error(ErrorKind::kValue, "is not one number", [&] { (x * 3).backward(); });
  expect_error(ErrorKind::kValue, "the seed is float32[1]",
               [&] { autodiff::backward(x * 3, {floats({1})}); });
  EXPECT_EQ(values_of(autodiff::backward(x * 3, {floats({1, 10})})[x]), (Floats{3, 30}));
}

TEST_P(Autodiff, AGraphIsUsedUpUnlessItIsKept) {
  const Tensor x = floats({3}).require_grad();
  const Tensor y = x * x;
  autodiff::Gradients total = autodiff::backward(y, {.keep_graph = true});
  total += y.backward();
  EXPECT_EQ(total[x].item<float>(), 12);
  expect_error(ErrorKind::kRuntime, "pass keep_graph", [&] { y.backward(); });
  expect_error(ErrorKind::kValue, "is not a leaf", [&] { total[y]; });
  expect_error(ErrorKind::kValue, "does not depend on", [&] { total[x.require_grad()]; });
}

TEST_P(Autodiff, EachLeafsGradientIsItsOwnToChange) {
  const Tensor a = floats({1, 2}).require_grad();
  const Tensor b = floats({3, 4}).require_grad();
  const auto gradients = sum((a + b) * 2).backward();
  gradients[a].copy_from(0);
  EXPECT_EQ(values_of(gradients[b]), (Floats{2, 2}));
  EXPECT_NO_THROW(sum(a).backward()[a].copy_from(0));
}

TEST_P(Autodiff, AChangeInPlaceIsRefusedOrNoticed) {
  Tensor x = floats({2}).require_grad();
  expect_error(ErrorKind::kValue, "under autodiff::NoGrad", [&] { x -= 1; });
  expect_error(ErrorKind::kValue, "slice_assign", [&] { floats({0})[0] += x[0]; });
  for (const Context& context : {Context::enabled(), Context::balanced()}) {
    const Tensor factor = floats({5});
    const Tensor y = square(x.with_context(context) * factor);
    factor.copy_from(6);
    expect_error(ErrorKind::kRuntime, "has been changed in place", [&] { y.backward(); });
  }
}

TEST_P(Autodiff, AFrozenWeightDoesNotMakeItKeepTheActivations) {
  const Tensor weight = ones({64, 64}, device);
  const Tensor x = ones({64, 64}, device).require_grad();
  const std::uint64_t before = device.stats().memory_bytes;
  const Tensor loss = sum(matmul(matmul(matmul(x, weight), weight), weight));
  EXPECT_EQ(device.stats().memory_bytes - before, 4U);
  EXPECT_EQ(loss.backward()[x][0][0].item<float>(), 64 * 64 * 64);
}

struct Training {
  // Eight residual blocks, with dropout.
  Training(const Device& where, const Context& context) {
    const Device device = where.with_autodiff(context);
    Generator generator(3);
    const Tensor weight = (randn({32, 32}, device, DType::kF32, generator) / 6).require_grad();
    const std::uint64_t resting = device.stats().memory_bytes;
    device.reset_peak_memory();
    Tensor x = randn({256, 32}, device, DType::kF32, generator);
    for (int block = 0; block < 8; ++block) {
      const Tensor hidden = linear(layer_norm(x), weight);
      x = x + dropout(linear(silu(hidden) * tanh(hidden + 1), weight), 0.1, generator);
    }
    gradient = values_of(mean(square(x)).backward()[weight]);
    peak_bytes = device.stats().peak_memory_bytes - resting;
  }

  Floats gradient;
  std::uint64_t peak_bytes;
};

TEST_P(Autodiff, BalancedCheckpointingGivesTheSameGradientsInLessMemory) {
  const Training plain(device, Context::enabled());
  const Training balanced(device, Context::balanced());
  EXPECT_EQ(balanced.gradient, plain.gradient);
  EXPECT_LT(balanced.peak_bytes, plain.peak_bytes * 6 / 10);
  RecordProperty("peaks", concat(balanced.peak_bytes, " of ", plain.peak_bytes));
}

TEST_P(Autodiff, ACustomRuleChoosesWhatIsRecomputed) {
  const Training plain(device, Context::enabled());
  const Training keeping(device, Context::custom([](const autodiff::Step&) { return false; }));
  const Training sparing(
      device, Context::custom([](const autodiff::Step& step) { return step.op == "silu"; }));
  const Training redoing(device, Context::custom([](const autodiff::Step&) { return true; }));
  EXPECT_EQ(keeping.peak_bytes, plain.peak_bytes);
  EXPECT_LT(sparing.peak_bytes, plain.peak_bytes);
  EXPECT_EQ(sparing.gradient, plain.gradient);
  EXPECT_EQ(redoing.gradient, plain.gradient);
}

TEST(Recomputing, APoolGivesTheSameValuesAgain) {
  const Device device =
      Device::host().with_autodiff(Context::custom([](const autodiff::Step&) { return true; }));
  const Tensor x = Tensor::from(Floats{1, 3, 4, 2}, {1, 1, 4}, device).require_grad();
  EXPECT_EQ(values_of(sum(square(max_pool(x, {2}))).backward()[x]), (Floats{0, 6, 8, 0}));
}

TEST(DeepGraph, NeitherBackwardNorDestructionOverflowsTheStack) {
  constexpr int kDepth = 150000;
  for (const Context& context : {Context::enabled(), Context::balanced()}) {
    const Tensor x = ones({}, Device::host().with_autodiff(context)).require_grad();
    Tensor y = x;
    for (int i = 0; i < kDepth; ++i) y = i % 100 == 0 ? abs(y) : y + x;
    EXPECT_EQ(autodiff::backward(y, {.keep_graph = true})[x].item<int>(),
              1 + kDepth - (kDepth / 100));
  }
}

}  // namespace
}  // namespace teletensor::testing
