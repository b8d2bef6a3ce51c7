// tests/python/cpp/test_experts.py compares the same layer with PyTorch, on four servers.

#include "shared/tensor/layout.h"
#include "tests/cpp/library/variants.h"

namespace teletensor::testing {
namespace {

using namespace sharding;
using enum ErrorKind;
using nn::Parameter;

TEST(Ownership, IsRunningTotals) {
  const Ownership ownership({0, 2, 2, 5});
  EXPECT_EQ(ownership.world(), 3);
  EXPECT_EQ((Shape{ownership.first(2), ownership.count(1), ownership.count(2)}), (Shape{2, 0, 3}));
  EXPECT_EQ((Shape{ownership.owner_of(1), ownership.owner_of(2)}), (Shape{0, 2}));
  EXPECT_EQ(Ownership::even(5, 3).prefix(), (Shape{0, 2, 4, 5}));
  expect_error(kValue, "[0, 3, 2] decreases from 3 to 2", [] { Ownership({0, 3, 2}); });
  expect_error(kValue, "must start at 0", [] { Ownership({4, 4}); });
  expect_error(kIndex, "no rank 3", [&] { ownership.count(3); });
  expect_error(kIndex, "no rank -1", [&] { ownership.first(-1); });
  expect_error(kIndex, "no expert 5", [&] { ownership.owner_of(5); });
}

TEST(Experts, EachCheckOfValidateHasItsOwnMessage) {
  const Device host = Device::host();
  const Ownership ownership({0, 2});
  const auto floats = [&](const Shape& shape, DType dtype = DType::kF32) {
    return zeros(shape, host, dtype);
  };
  const auto slice = [&](const Shape& shape, std::int64_t length, std::int64_t rank,
                         std::int64_t world) {
    return Parameter(floats({length}), nn::Role::kWeight, nn::Slicing{shape, rank, world});
  };
  const Shape in = {2, 3, 4};
  const Shape out = {2, 4, 3};
  const auto refused = [&](std::string_view why, const Projection& gate, const Projection& up,
                           const Projection& down, ErrorKind kind = kValue) {
    expect_error(kind, why, [&] { Experts(ownership, 0, gate, up, down); });
  };
  refused("gate must have 3 axes", floats({3, 4}), floats(in), floats(out));
  refused("gate has 1 experts, but rank 0 owns 2", floats({1, 3, 4}), floats(in), floats(out));
  refused("H and I must be positive", floats({2, 0, 4}), floats(in), floats(out));
  refused("up must be [2, 3, 4]", floats(in), floats(out), floats(out));
  refused("down must be [E, H, I]", floats(in), floats(in), floats(in));
  refused("or float32, not float64", floats(in, DType::kF64), floats(in), floats(out), kType);
  refused("one dtype", floats(in), floats(in), floats(out, DType::kF16), kType);
  refused("one device", floats(in), zeros(in, device_named("Remote")), floats(out));
  refused("one data topology", slice(in, 12, 0, 2), slice(in, 12, 1, 2), slice(out, 12, 0, 2));
  refused("the slice of down.weight is float32[11]", slice(in, 12, 0, 2), slice(in, 12, 0, 2),
          slice(out, 11, 0, 2));
  refused("rank 2, which is not in a world of 2", slice(in, 12, 2, 2), slice(in, 12, 2, 2),
          slice(out, 12, 2, 2));
  Projection adapted = floats(in);
  adapted.adapter = {Parameter(floats({2, 1, 4})), Parameter(floats({2, 4, 1}))};
  refused("the adapter of up has A of [2, 1, 4] and B of [2, 4, 1]", floats(in), adapted,
          floats(out));
  expect_error(kIndex, "no rank 1", [&] { Experts(ownership, 1, 4, 3, host); });

  // Also within another module, before it is sharded and before it is gathered.
  struct Block : nn::Module {
    explicit Block(Experts own) : experts(std::move(own)) {}
    void visit(nn::Visitor& visitor) const override { visitor("experts", experts); }
    Experts experts;
  };
  for (const bool sharded : {false, true}) {
    const Context context = contexts_for({device_named("Remote")}).front();
    Block block(Experts(ownership, 0, 4, 3, host));
    if (sharded) block = context.shard(block);
    std::swap(block.experts.up, block.experts.down);
    expect_error(kValue, "up must be",
                 [&] { sharded ? context.gather(block) : context.shard(block); });
  }
}

TEST(Experts, AdaptersStartWithNoEffectAndFreezeTheBase) {
  const Device host = Device::host();
  Experts experts(Ownership({0, 2}), 0, 4, 6, host);
  const Tensor rows = randn({3, 4}, host);
  const Floats original = values_of(experts(rows, {1, 2}));
  experts.gate.add_adapter({.rank = 4, .alpha = 6});
  experts.down.add_adapter({.rank = 4, .alpha = 6, .rank_stabilized = true});
  EXPECT_EQ(experts.gate.adapter.value_or(Adapter()).scale, 1.5);
  EXPECT_EQ(experts.down.adapter.value_or(Adapter()).scale, 3);
  EXPECT_EQ(values_of(experts(rows, {1, 2})), original);
  std::vector<std::string> trained;
  for (const auto& [name, parameter, place] : experts.named_parameters()) {
    if (parameter.value().requires_grad())
      trained.push_back(concat(name, format_list(parameter.shape())));
  }
  EXPECT_EQ(trained, (std::vector<std::string>{"gate.lora_A[2, 4, 4]", "gate.lora_B[2, 6, 4]",
                                               "up.weight[2, 6, 4]", "down.lora_A[2, 4, 6]",
                                               "down.lora_B[2, 4, 4]"}));
  for (const Parameter& part : experts.parameters(nn::Selection::kAdapters))
    part.set(ones_like(part));
  EXPECT_NE(values_of(experts(rows, {1, 2})), original);
  experts.use_adapters = false;
  EXPECT_EQ(values_of(experts(rows, {1, 2})), original);
  expect_error(kValue, "[1, 1] don't split 3 rows", [&] { experts(rows, {1, 1}); });
  expect_error(kType, "the weights are float32",
               [&] { experts(rows.astype(DType::kF16), {1, 2}); });
}

TEST(Experts, VisitorsWalkFloatPackedAndAdapterShards) {
  const Context context = contexts_for({device_named("Remote")}).front();
  const auto counts_in = [&](const std::string& variant) {
    const Experts sharded = context.shard(experts_of(variant, Ownership({0, 2}), 0));
    sharded.set_trainable(true);
    using enum nn::Selection;
    for (const Parameter& part : sharded.parameters(kPacked))
      EXPECT_FALSE(part.value().requires_grad());
    return Shape{std::ssize(sharded.parameters(kFloats)), std::ssize(sharded.parameters(kPacked)),
                 std::ssize(sharded.parameters(kAdapters))};
  };
  EXPECT_EQ(counts_in("Dense"), (Shape{3, 0, 0}));
  EXPECT_EQ(counts_in("Lora"), (Shape{9, 0, 6}));
  EXPECT_EQ(counts_in("AwqLora"), (Shape{6, 9, 6}));
  EXPECT_EQ(counts_in("Nf4"), (Shape{0, 6, 0}));
  EXPECT_EQ(counts_in("Mixed"), (Shape{1, 5, 0}));
}

// Every expert on every token, with the plain ops, and then a choice among the results.
Tensor plainly(const Experts& all, const Tensor& x, const Routing& routing) {
  const auto weights = [](const Projection& projection) {
    const auto* const packed = std::get_if<nn::PackedParameter>(&projection.base);
    Tensor base = packed != nullptr ? dequantize(packed->value())
                                    : std::get<Parameter>(projection.base).value();
    if (const auto& lora = projection.adapter)
      base = base + (matmul(lora->b, lora->a) * lora->scale);
    return base.transpose();
  };
  const Tensor each =
      matmul(silu(matmul(x, weights(all.gate))) * matmul(x, weights(all.up)), weights(all.down));
  const Tensor shares =
      scatter(zeros({x.size(0), each.size(0)}, x.device()), 1, routing.experts, routing.weights);
  return sum(each * shares.transpose().unsqueeze(2), 0);
}

void expect_near(const Tensor& found, const Tensor& expected) {
  ASSERT_EQ(found.shape(), expected.shape());
  if (found.numel() == 0) return;
  EXPECT_LT(
      max(abs(found.to_device(Device::host()) - expected) / (1 + abs(expected))).item<float>(),
      1e-4);
}

TT_IN_EACH_LAYOUT(Mixture);

TEST_P(Mixture, MatchesThePlainOpsInEveryVariant) {
  constexpr std::int64_t kExperts = 5;
  // Rank 2 has no tokens, and expert 3 gets none.
  const Shape ends = {0, 14, 17, 17, 40};
  const Device host = Device::host();
  manual_seed(0);
  const Tensor tokens = randn({ends.back(), kHidden}, host).require_grad();
  const Tensor logits =
      (randn({ends.back(), kExperts}, host) - ((arange(kExperts, host) == 3) * 99)).require_grad();
  const std::vector<Ownership> ownerships = {Ownership({0, 2, 5}), Ownership({0, 0, 5}),
                                             Ownership({0, 5}), Ownership({0, 1, 3, 4, 5})};
  for (std::size_t i = 0; i < variants().size(); ++i) {
    const Ownership& ownership = ownerships[i % ownerships.size()];
    const Experts all = experts_of(variants()[i], Ownership({0, kExperts}), 0);
    const Tensor expected = plainly(all, tokens, route(logits, 2));
    const autodiff::Gradients wanted = sum(expected * expected).backward();
    on_each_rank(meshes_for(devices_in(GetParam(), 4), ownership.world()), [&](const Mesh& mesh) {
      SCOPED_TRACE(concat(variants()[i], " on rank ", mesh.all.rank()));
      const Slice own(ends[mesh.all.rank()], ends[mesh.all.rank() + 1]);
      const Tensor x = tokens.detach()[own].to_device(mesh.all.device()).require_grad();
      const Tensor scores = logits.detach()[own].to_device(mesh.all.device()).require_grad();
      const std::int64_t owner = mesh.experts.rank();
      const Experts experts = mesh.data.shard(experts_of(variants()[i], ownership, owner));
      const Tensor y = mix(mesh, experts, x, route(scores, 2));
      const autodiff::Gradients found = sum(y * y).backward();
      expect_near(y.detach(), expected.detach()[own]);
      expect_near(found[x], wanted[tokens][own]);
      expect_near(found[scores], wanted[logits][own]);
      const Slice owned(ownership.first(owner), ownership.first(owner) + ownership.count(owner));
      for (std::size_t p = 0; p < all.parameters().size(); ++p) {
        const Tensor unsharded = all.parameters()[p].value();
        const Tensor shard = experts.parameters()[p].value();
        ASSERT_EQ(found.contains(shard), wanted.contains(unsharded));
        if (!wanted.contains(unsharded)) continue;
        const Tensor padded = pad(wanted[unsharded][owned].flatten(), {{0, mesh.data.world()}});
        expect_near(found[shard], padded[Slice(mesh.data.rank() * shard.numel(),
                                               (mesh.data.rank() + 1) * shard.numel())]);
      }
    });
  }
}

TEST_P(Mixture, OneRanksMistakeReachesAllFour) {
  using Mistake = std::function<void(Experts&, Tensor&, Routing&)>;
  const std::vector<std::pair<std::string, Mistake>> mistakes = {
      {"up must be", [](Experts& experts, Tensor&, Routing&) { experts.up = experts.down; }},
      {"has the ownership",
       [](Experts& experts, Tensor&, Routing&) {
         experts = experts_of("Dense", Ownership({0, 1, 3}), 1);
       }},
      {"require a gradient", [](Experts&, Tensor& x, Routing&) { x = x.require_grad(); }},
      {"has no index 9", [](Experts&, Tensor&, Routing& routing) { routing.experts += 9; }},
  };
  for (const auto& [why, mistake] : mistakes) {
    const std::vector<Mesh> meshes = meshes_for(devices_in(GetParam(), 4), 2);
    on_threads(4, [&](std::size_t rank) {
      const Mesh& mesh = meshes[rank];
      Experts experts =
          mesh.data.shard(experts_of("Dense", Ownership({0, 2, 3}), mesh.experts.rank()));
      Tensor x = ones({2, kHidden}, mesh.all.device());
      Routing routing{zeros({2, 1}, x.device(), DType::kI64), ones({2, 1}, x.device())};

      if (rank == 3) mistake(experts, x, routing);
      try {
        values_of(mix(mesh, experts, x, routing));
        ADD_FAILURE() << "rank " << rank << " did not hear: " << why;
      } catch (const Error& error) {
        EXPECT_NE(std::string(error.what()).find(why), std::string::npos) << error.what();
      }
    });
  }
}

}  // namespace
}  // namespace teletensor::testing
