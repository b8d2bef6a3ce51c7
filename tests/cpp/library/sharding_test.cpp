#include <numeric>

#include "tests/cpp/library/variants.h"

namespace teletensor::testing {
namespace {

using namespace sharding;
using enum ErrorKind;
using nn::Parameter;

TT_IN_EACH_LAYOUT(Sharding);

// Its output layer is its embedding.
struct Tied : nn::Module {
  explicit Tied(const Device& device)
      : embedding(7, 3, device), head(3, 7, device), scale(full({}, 2, device)) {
    head.weight = embedding.weight;
  }
  void visit(nn::Visitor& visitor) const override {
    visitor("embedding", embedding)("head", head)("scale", scale);
  }
  Tensor operator()(const Tensor& tokens) const { return head(embedding(tokens) * scale); }

  nn::Embedding embedding;
  nn::Linear head;
  Parameter scale;
};

std::vector<nn::ParameterId> ids_of(const nn::Module& module) {
  std::vector<nn::ParameterId> ids;
  std::ranges::transform(module.parameters(), std::back_inserter(ids), &Parameter::id);
  return ids;
}

template <class M>
void expect_round_trip(const Context& context, const M& unsharded) {
  const M sharded = context.shard(unsharded);
  EXPECT_EQ(ids_of(sharded), ids_of(unsharded));
  for (const Parameter& shard : sharded.parameters()) {
    const std::int64_t count =
        std::reduce(shard.shape().begin(), shard.shape().end(), 1, std::multiplies());
    EXPECT_EQ(shard.slicing(), (nn::Slicing{shard.shape(), context.rank(), context.world()}));
    EXPECT_EQ(shard.value().shape(), Shape{(count + context.world() - 1) / context.world()});
  }
  for (const M& gathered : {context.gather(sharded), context.gather_inference(sharded)}) {
    expect_same_parameters(gathered, unsharded);
    EXPECT_EQ(ids_of(gathered), ids_of(unsharded));
  }
}

TEST_P(Sharding, EveryVariantGathersBackToTheSameBitsAndIds) {
  // The first owner has no experts, and the last one's NF4 windows start inside a block.
  const Ownership ownership({0, 0, 2, 7});
  const Tied tied(Device::host());
  for (std::size_t world = 1; world <= 4; ++world) {
    on_each_rank(contexts_for(devices_in(GetParam(), world)), [&](const Context& context) {
      expect_round_trip(context, tied);
      for (const std::string& variant : variants()) {
        for (const std::int64_t owner : {0, 2}) {
          SCOPED_TRACE(concat(variant, " of owner ", owner, " among ", world));
          Experts unsharded = experts_of(variant, ownership, owner);
          if (variant == "Selectable") unsharded.up = unsharded.gate;  // Tied.
          if (variant == "Nf4Window" && owner == 2) {
            EXPECT_EQ(std::get<nn::PackedParameter>(unsharded.up.base).layout.offset, 2 * 192 % 70);
          }
          expect_round_trip(context, unsharded);
          EXPECT_EQ(context.shard(unsharded).dimensions(),
                    (Shape{ownership.count(owner), kHidden, kInner}));
        }
      }
    });
  }
}

TEST_P(Sharding, SlicesArePaddedWithZerosAndKeepEveryBit) {
  // Signalling NaNs, a negative zero and a subnormal, in float16.
  const std::vector<std::uint16_t> bits = {0x7c01, 0xfd55, 0x8000, 0x0001, 0x3c00};
  const Parameter unsharded(
      Tensor::from_bytes(std::as_bytes(std::span(bits)), {5}, DType::kF16, Device::host()));
  on_each_rank(contexts_for(devices_in(GetParam(), 4)), [&](const Context& context) {
    const Parameter shard = context.shard(unsharded);
    std::vector<std::byte> padded = bytes_of(unsharded);
    padded.resize(16);
    const auto own = padded.begin() + (4 * context.rank());
    EXPECT_TRUE(bytes_of(shard.value()) == std::vector(own, own + 4));
    EXPECT_TRUE(bytes_of(context.gather(shard)) == bytes_of(unsharded));
  });
}

TEST_P(Sharding, TrainingMatchesOneDeviceOnTheSumOfTheLosses) {
  constexpr int kWorld = 3;
  const auto loss_of = [](const Tied& model, std::int64_t rank, const Device& device) {
    const Tensor tokens = (arange(4, device) * (rank + 1)) % 7;
    return nn::cross_entropy(model(tokens), (tokens + 1) % 7);
  };
  manual_seed(0);
  const Tied start(Device::host());
  const Tied alone(Device::host());
  alone.load_state(start.state());
  nn::AdamW reference(alone.parameters(), {.learning_rate = 0.1});
  for (int step = 0; step < 3; ++step) {
    Tensor loss = zeros({}, Device::host());
    for (int rank = 0; rank < kWorld; ++rank) loss = loss + loss_of(alone, rank, Device::host());
    reference.step(loss.backward());
  }
  on_each_rank(contexts_for(devices_in(GetParam(), kWorld)), [&](const Context& context) {
    const Tied sharded = context.shard(start);
    nn::AdamW optimizer(sharded.parameters(), {.learning_rate = 0.1});
    for (int step = 0; step < 3; ++step)
      optimizer.step(loss_of(context.gather(sharded), context.rank(), context.device()).backward());
    EXPECT_EQ(optimizer.state(sharded.head.weight).moments.at(1).shape(), Shape{7});
    for (const auto& [name, value] : context.gather_inference(sharded).state()) {
      EXPECT_LT(max(abs(value.to_device(Device::host()) - alone.state().at(name))).item<float>(),
                1e-4)
          << name;
    }
  });
}

class ShardsOnServers : public ::testing::Test {
 protected:
  // Each is alone in its session.
  static Devices devices(std::size_t count) {
    Devices all;
    while (all.size() < count)
      all.push_back(Device::remote(shared_server().link(), {.own_session = true}));
    return all;
  }
};

TEST_F(ShardsOnServers, OnlyOneLayersWeightsAreWholeAtATimeAndNoStepWaits) {
  constexpr std::uint64_t kLayerBytes = std::uint64_t{256} * 256 * 4;
  for (const autodiff::Context& style :
       {autodiff::Context::enabled(), autodiff::Context::balanced()}) {
    on_each_rank(contexts_for(devices(2)), [&](const Context& context) {
      const Device& device = context.device();
      std::vector<Parameter> layers;
      while (layers.size() < 8)
        layers.push_back(context.shard(Parameter(eye(256, Device::host()))));
      // Frozen ones too are gathered again.
      for (std::size_t i = 1; i < layers.size(); ++i) layers[i].set_trainable(false);
      const DeviceStats before = device.stats();
      device.reset_peak_memory();
      Tensor x = ones({1, 256}, device.with_autodiff(style));
      for (const Parameter& layer : layers) x = linear(x, context.gather(layer));
      EXPECT_LT(device.stats().memory_bytes - before.memory_bytes, kLayerBytes / 8);
      const Tensor gradient = sum(x).backward()[layers[0].value()];
      EXPECT_LT(device.stats().peak_memory_bytes - before.memory_bytes, 3 * kLayerBytes);
      EXPECT_EQ(device.stats().round_trips, before.round_trips);
      EXPECT_EQ(values_of(gradient), Floats(256 * 256 / 2, 2));
    });
  }
}

TEST_F(ShardsOnServers, TiesHoldAcrossCallsUntilTheParameterChanges) {
  const Context context = contexts_for(devices(1)).front();
  const Tied unsharded(Device::host());
  const nn::Embedding embedding = context.shard(unsharded.embedding);
  const nn::Linear head = context.shard(unsharded.head);
  embedding.weight.set(ones({21}, context.device()));
  EXPECT_EQ(values_of(head.weight.value()), Floats(21, 1));
  unsharded.head.weight.set(full({7, 3}, 5, Device::host()));
  EXPECT_EQ(values_of(context.shard(unsharded.head).weight.value()), Floats(21, 5));
  EXPECT_FALSE(unsharded.head.weight.slicing());
}

TEST_F(ShardsOnServers, MisuseIsRefused) {
  const Devices one = devices(1);
  const nn::Linear unsharded(2, 2, Device::host());
  const auto refused = [&](std::string_view why, const auto& action) {
    const Context context = contexts_for(one).front();
    expect_error(kValue, why, [&] { action(context, context.shard(unsharded)); });
  };
  using Layer = const nn::Linear&;
  refused("'weight' is a shard already", [](const Context& c, Layer sharded) { c.shard(sharded); });
  refused("'weight' is not a shard", [&](const Context& c, Layer) { c.gather(unsharded); });
  refused("one rank's shard of [2",
          [&](const Context&, Layer sharded) { sharded(ones({2}, one[0])); });
  refused("use a checkpoint", [](const Context&, Layer sharded) { sharded.state(); });
  refused("is the shard of rank 1 of 2, but this context is rank 0 of 1",
          [&](const Context& c, Layer) {
            c.gather(Parameter(ones({2}, one[0]), nn::Role::kWeight, nn::Slicing{{4}, 1, 2}));
          });
  struct ByPointer : nn::Module {
    void visit(nn::Visitor& visitor) const override { visitor("inner", *inner); }
    std::shared_ptr<nn::Linear> inner = std::make_shared<nn::Linear>(2, 2, Device::host());
  };
  refused("by value, not by pointer", [](const Context& c, Layer) { c.shard(ByPointer()); });
  expect_error(kUnsupported, "unavailable on host", [] { contexts_for({Device::host()}); });
  expect_error(kValue, "1 devices don't divide among 2", [&] { meshes_for(one, 2); });
}

TEST_F(ShardsOnServers, AShardThatChangesBeforeTheBackwardPassIsNoticed) {
  const auto change_early = [](const Context& context) {
    const Parameter shard = context.shard(Parameter(eye(2, Device::host())));
    const Tensor loss =
        sum(linear(ones({2}, context.device()).require_grad(), context.gather(shard)));
    shard.value().detach().copy_from(0);
    loss.backward();
  };
  expect_error(kRuntime, "changed in place",
               [&] { on_each_rank(contexts_for(devices(2)), change_early); });
}

TEST_P(Sharding, RanksThatAreOutOfStepGetAnErrorAndNotEachOthersData) {
  const auto use_another = [](const Context& context) {
    const Parameter a = context.shard(Parameter(ones({4}, Device::host())));
    const Parameter b = context.shard(Parameter(ones({4}, Device::host())));
    const std::array unsharded_parameters = {context.gather(a), context.gather(b)};
    sum(unsharded_parameters.at(context.rank()).value()).backward();
  };
  expect_error(kValue, "disagree on the tensor that they mean",
               [&] { on_each_rank(contexts_for(devices_in(GetParam(), 2)), use_another); });
}

TEST_P(Sharding, RanksThatGatherDifferentParametersOfOneShapeAllGetAnError) {
  const std::vector<Context> contexts = contexts_for(devices_in(GetParam(), 2));
  on_threads(2, [&](std::size_t rank) {
    const std::array layers = {contexts[rank].shard(nn::Linear(2, 2, Device::host())),
                               contexts[rank].shard(nn::Linear(2, 2, Device::host()))};
    expect_error(kValue, "disagree on the tensor that they mean",
                 [&] { values_of(contexts[rank].gather(layers.at(rank).weight)); });
  });
}

TEST_P(Sharding, ARankThatFailsACheckTellsTheOthers) {
  const std::vector<Context> contexts = contexts_for(devices_in(GetParam(), 3));
  on_threads(3, [&](std::size_t rank) {
    const nn::Linear sharded = contexts[rank].shard(nn::Linear(3, 3, Device::host()));
    if (rank == 1) sharded.bias.set(ones({2}, contexts[rank].device()));
    expect_error(rank == 1 ? kValue : kPeer, "the slice of 'bias' is float32[2]",
                 [&] { values_of(contexts[rank].gather(sharded).weight); });
  });
}

}  // namespace
}  // namespace teletensor::testing
