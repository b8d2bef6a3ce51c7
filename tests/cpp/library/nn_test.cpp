#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

TT_ON_EACH_DEVICE(Modules);

// Its head is tied to its embedding.
struct Model : nn::Module {
  explicit Model(const Device& device)
      : tokens(7, 4, device),
        layers{{4, 4, device}, {4, 4, device, false}},
        norm(4, device),
        head(4, 7, device, false) {
    head.weight = tokens.weight;
  }

  void visit(nn::Visitor& visitor) const override {
    visitor("tokens", tokens)("layers", layers)("norm", norm)("head", head);
  }
  Tensor operator()(const Tensor& ids) const {
    return head(norm(layers[1](relu(layers[0](tokens(ids))))));
  }

  nn::Embedding tokens;
  std::vector<nn::Linear> layers;
  nn::RmsNorm norm;
  nn::Linear head;
};

std::vector<std::string> names_in(const nn::Module& module) {
  std::vector<std::string> names;
  for (const auto& named : module.named_parameters()) names.push_back(named.name);
  return names;
}

TEST_P(Modules, TiedWeightsStayOneParameterThroughAMove) {
  const Model model(Device::host());
  const nn::ParameterId id = model.tokens.weight.id();
  model.to_device(device);
  EXPECT_EQ(names_in(model),
            (std::vector<std::string>{"tokens.weight", "layers.0.weight", "layers.0.bias",
                                      "layers.1.weight", "norm.weight"}));
  EXPECT_EQ(model.head.weight.id(), id);
  EXPECT_NE(model.norm.weight.id(), id);
  EXPECT_EQ(model.head.weight.value().device(), device);
  model.tokens.weight.value().detach().copy_from(3);
  EXPECT_EQ(min(model.head.weight).item<int>(), 3);
}

TEST_P(Modules, AModelLearnsAcrossAMoveAndFrozenPartsStay) {
  const Model model(Device::host());
  model.layers[1].set_trainable(false);
  const Floats frozen = values_of(model.layers[1].weight);
  nn::AdamW optimizer(model.parameters(), {.learning_rate = 0.05});
  const auto step = [&] {
    const Tensor ids = arange(3, model.norm.weight.value().device());
    Tensor loss = nn::cross_entropy(model(ids), ids + 1);
    optimizer.step(loss.backward());
    return loss;
  };
  const auto first = step().item<float>();
  model.to_device(device);
  step();
  const std::uint64_t before = device.stats().round_trips;
  for (int i = 0; i < 80; ++i) step();
  EXPECT_EQ(device.stats().round_trips, before);
  EXPECT_LT(step().item<float>(), first / 10);
  EXPECT_EQ(values_of(model.layers[1].weight), frozen);
}

TEST_P(Modules, SavedWeightsLoadIntoAnotherModel) {
  const Scratch folder;
  const Model trained(device);
  const Model fresh(device);
  trained.save(folder.path / "weights");
  fresh.load(folder.path / "weights");
  EXPECT_EQ(values_of(fresh(integers({1, 5}))), values_of(trained(integers({1, 5}))));
  EXPECT_TRUE(fresh.head.weight.value().requires_grad());

  // It copies, so the source stays its own.
  fresh.load_state(trained.state());
  fresh.norm.weight.value().detach().copy_from(9);
  EXPECT_EQ(max(trained.norm.weight).item<int>(), 1);
}

TEST(Module, AStateThatDoesNotFitChangesNothing) {
  const Device host = Device::host();
  const Model model(host);
  const Floats before = values_of(model.tokens.weight);
  TensorsByName state = Model(host).state();
  state["extra"] = ones({1}, host);
  expect_error(ErrorKind::kValue, "the module has no 'extra'", [&] { model.load_state(state); });
  state["norm.weight"] = ones({5}, host);
  expect_error(ErrorKind::kValue, "'norm.weight' is float32[5], but the module's is float32[4]",
               [&] { model.load_state(state, true); });
  state.erase("norm.weight");
  expect_error(ErrorKind::kValue, "there is no value for 'norm.weight'",
               [&] { model.load_state(state, true); });
  EXPECT_EQ(values_of(model.tokens.weight), before);

  // A tied weight may come under its other name, and in another dtype.
  state["norm.weight"] = ones({4}, host);
  state.erase("tokens.weight");
  state["head.weight"] = full({7, 4}, 2, host, DType::kBF16);
  model.load_state(state, true);
  EXPECT_EQ(model.tokens.weight.value().dtype(), DType::kF32);
  EXPECT_EQ(min(model.tokens.weight).item<int>(), 2);
}

TEST(Module, LayersStartInPyTorchsRanges) {
  const Device host = Device::host();
  const nn::Conv layer(8, 400, {3, 3}, host, {.groups = 2});
  EXPECT_EQ(layer.weight.value().shape(), (Shape{400, 4, 3, 3}));
  EXPECT_NEAR(max(layer.weight).item<float>(), 1 / 6.0, 1e-3);
  EXPECT_NEAR(min(nn::Linear(100, 200, host).weight).item<float>(), -0.1, 1e-3);
  EXPECT_EQ(layer(ones({1, 8, 5, 4}, host)).shape(), (Shape{1, 400, 3, 2}));
  EXPECT_EQ(values_of(nn::LayerNorm(2, host, 0)(arange(2, host, DType::kF32))), (Floats{-1, 1}));
}

TEST_P(Modules, DecodingWithACacheEqualsCausalAttentionOverEverything) {
  const autodiff::NoGrad inference;
  const nn::MultiHeadAttention layer(8, 2, device);
  const Tensor x = randn({2, 12, 8}, device);
  nn::KvCache cache;
  std::vector<Tensor> parts;
  for (const std::int64_t count : {2, 1, 3, 1, 5})
    parts.push_back(layer(x.slice(1, {cache.length(), cache.length() + count}), cache));
  EXPECT_LT(max(abs(concatenate(parts, 1) - layer(x, {.causal = true}))).item<float>(), 1e-5);
  expect_error(ErrorKind::kValue, "doesn't match what the cache holds",
               [&] { layer(x[Slice(0, 1)], cache); });
}

TEST(Optimizer, MistakesAreRefused) {
  const nn::Linear layer(2, 2, Device::host());
  expect_error(ErrorKind::kValue, "it got no parameters", [&] { nn::Sgd({}); });
  expect_error(ErrorKind::kValue, "can't be negative",
               [&] { nn::Sgd(layer.parameters(), {.learning_rate = -1}); });
  expect_error(ErrorKind::kValue, "the betas",
               [&] { nn::AdamW(layer.parameters(), {.beta1 = 1}); });
  const auto gradients = sum(layer(ones({2}, Device::host()))).backward();
  layer.load_state(layer.state());
  expect_error(ErrorKind::kValue, "none of its parameters has a gradient",
               [&] { nn::Sgd(layer.parameters()).step(gradients); });
}

}  // namespace
}  // namespace teletensor::testing
