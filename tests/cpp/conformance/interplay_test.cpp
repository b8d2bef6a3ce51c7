// What ATen is the reference for, besides single ops.

#include <ATen/DLConvertor.h>
#include <torch/csrc/autograd/autograd.h>

#include "shared/backends/libtorch/types.h"
#include "tests/cpp/conformance/case.h"
#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

TT_ON_EACH_DEVICE(LikeAten);

bool close(const Tensor& ours, const at::Tensor& theirs) {
  return at::allclose(to_aten(ours), theirs, 1e-4, 1e-5);
}

TEST(Promotion, FollowsAten) {
  const auto has_arithmetic = [](DType dtype) {
    return (kFloats | kSigned | DTypes{DType::kBool, DType::kU8}).contains(dtype);
  };
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (!has_arithmetic(DType(i))) continue;
    const at::Tensor a = at::ones({2}, libtorch::to_aten(DType(i)));
    const Tensor ours = from_aten(a, Device::host());
    EXPECT_EQ(libtorch::to_aten((ours * 2).dtype()), (a * 2).scalar_type());
    EXPECT_EQ(libtorch::to_aten((ours * 0.5).dtype()), (a * 0.5).scalar_type());
    for (std::size_t j = 0; j < kDTypes.size(); ++j) {
      for (const Shape& shape : {Shape{}, Shape{2}}) {
        if (!has_arithmetic(DType(j))) continue;
        const at::Tensor b = at::ones(shape, libtorch::to_aten(DType(j)));
        EXPECT_EQ(libtorch::to_aten((ours * from_aten(b, Device::host())).dtype()),
                  (a * b).scalar_type())
            << DType(i) << " and " << DType(j) << ", of rank " << shape.size();
      }
    }
  }
}

TEST_P(LikeAten, EveryHalfValueConvertsAndSoDoesEachMidpoint) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const at::Tensor all = at::arange(-32768, 32768, at::kShort).view(libtorch::to_aten(dtype));
    const at::Tensor wide = all.to(at::kFloat);
    EXPECT_TRUE(
        at::allclose(to_aten(from_aten(all, device).astype(DType::kF32)), wide, 0, 0, true));
    const at::Tensor midpoints = (wide / 2) + (wide.roll(1) / 2);
    const at::Tensor near = at::cat({wide, midpoints, midpoints.nextafter(wide),
                                     midpoints.nextafter(wide.roll(1)), wide * 1.0004});
    EXPECT_TRUE(at::allclose(to_aten(from_aten(near, device).astype(dtype)).to(at::kFloat),
                             near.to(all.scalar_type()).to(at::kFloat), 0, 0, true));
  }
}

TEST_P(LikeAten, ActivationsStayAccurateFarFromZero) {
  const at::Tensor sizes = at::cat({at::logspace(-44, 38, 3001), at::linspace(0, 110, 3001)});
  const at::Tensor x = at::cat({sizes, -sizes});
  const std::vector<std::pair<Tensor (*)(const Tensor&), at::Tensor (*)(const at::Tensor&)>> pairs =
      {{exp, at::exp},         {log, at::log},   {tanh, at::tanh},
       {sigmoid, at::sigmoid}, {silu, at::silu}, {rsqrt, at::rsqrt}};
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    EXPECT_TRUE(at::allclose(to_aten(pairs[i].first(from_aten(x, device))),
                             pairs[i].second(x.to(at::kDouble)).to(at::kFloat), 2e-6, 1e-36, true))
        << i;
  }
}

TEST_P(LikeAten, MultiHeadAttentionHasItsWeightsInTheSameOrder) {
  const nn::MultiHeadAttention layer(12, 3, device);
  layer.in_bias.set(randn({36}, device));
  layer.out.bias.set(randn({12}, device));
  const Tensor x = randn({2, 5, 12}, device);
  const Tensor memory = randn({2, 5, 12}, device);
  const auto theirs = [&](const Tensor& source) {
    const at::Tensor other = to_aten(source);
    return std::get<0>(at::_native_multi_head_attention(
        to_aten(x), other, other, 12, 3, to_aten(layer.in_weight), to_aten(layer.in_bias),
        to_aten(layer.out.weight), to_aten(layer.out.bias)));
  };
  EXPECT_TRUE(close(layer(x), theirs(x)));
  EXPECT_TRUE(close(layer.cross(x, memory), theirs(memory)));
}

// Ten steps on one loss, beside the same steps of ATen's fused optimizer.
template <class Optimizer, class Options, class Step>
void expect_same_training(const Device& device, const Options& options, const Step& their_step) {
  const nn::Linear model(4, 3, device);
  Optimizer optimizer(model.parameters(), options);
  const Tensor x = randn({8, 4}, device);
  const std::vector<at::Tensor> weights = {to_aten(model.weight), to_aten(model.bias)};
  for (int step = 1; step <= 10; ++step) {
    optimizer.step(mean(square(model(x) - 1)).backward());
    const std::vector<at::Tensor> leaves = {weights[0].clone().requires_grad_(),
                                            weights[1].clone().requires_grad_()};
    std::vector<at::Tensor> gradients = torch::autograd::grad(
        {(at::linear(to_aten(x), leaves[0], leaves[1]) - 1).square().mean()}, leaves);
    for (at::Tensor& gradient : gradients) gradient = gradient.contiguous();
    their_step(weights, gradients, step);
  }
  EXPECT_TRUE(close(model.weight, weights[0]));
  EXPECT_TRUE(close(model.bias, weights[1]));
}

std::vector<at::Tensor> new_moments() { return {at::zeros({3, 4}), at::zeros({3})}; }

TEST_P(LikeAten, AdamW) {
  const std::array moments = {new_moments(), new_moments()};
  expect_same_training<nn::AdamW>(device, nn::AdamWOptions{0.05, 0.8, 0.9, 1e-3, 0.2},
                                  [&](Theirs weights, Theirs gradients, int step) {
                                    at::_fused_adamw_(
                                        weights, gradients, moments[0], moments[1], {},
                                        std::vector(2, at::scalar_tensor(step, at::kFloat)), 0.05,
                                        0.8, 0.9, 0.2, 1e-3, false, false);
                                  });
}

TEST_P(LikeAten, Sgd) {
  for (const nn::SgdOptions options : {nn::SgdOptions{0.1}, {0.1, 0.9, 0.1}, {0.1, 0.5, 0, true}}) {
    const std::vector<at::Tensor> velocities =
        options.momentum != 0 ? new_moments() : std::vector<at::Tensor>();
    expect_same_training<nn::Sgd>(device, options, [&](Theirs weights, Theirs gradients, int step) {
      at::_fused_sgd_(weights, gradients, velocities, options.weight_decay, options.momentum, 0.1,
                      0, options.nesterov, false, step == 1);
    });
  }
}

TEST_P(LikeAten, DlpackBringsInEveryDTypeWithItsStrides) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (!kCoreDTypes.contains(DType(i))) continue;
    const at::Tensor source =
        at::arange(24).to(libtorch::to_aten(DType(i))).view({4, 6}).slice(1, 1, 6, 2).t();
    const Tensor ours = from_dlpack(at::toDLPackVersioned(source), device);
    EXPECT_EQ(ours.device(), device);
    EXPECT_TRUE(to_aten(ours).equal(source)) << DType(i);
  }
}

TEST(Dlpack, SharesMemoryInBothDirections) {
  for (const Device& device : {Device::host(), Device::libtorch()}) {
    const at::Tensor theirs = at::zeros({2, 3});
    from_dlpack(at::toDLPackVersioned(theirs.t()), device)[1].copy_from(5);
    EXPECT_TRUE(theirs.equal(at::tensor({0.F, 5.F, 0.F, 0.F, 5.F, 0.F}).view({2, 3})));
    EXPECT_EQ(theirs.storage().use_count(), 1);

    const std::uint64_t before = device.stats().memory_bytes;
    Tensor ours = arange(6, device, DType::kBF16);
    at::Tensor view = at::fromDLPackVersioned(to_dlpack(ours[Slice(1, {}, 2)]));
    view.neg_();
    EXPECT_EQ(values_of(ours), (Floats{0, -1, 2, -3, 4, -5}));
    ours = {};
    EXPECT_EQ(view.sum().item<float>(), -9);
    view.reset();
    EXPECT_EQ(device.stats().memory_bytes, before);
  }
}

}  // namespace
}  // namespace teletensor::testing
