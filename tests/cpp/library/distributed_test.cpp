#include "tests/cpp/library/groups.h"

namespace teletensor::testing {
namespace {

using namespace distributed;
using namespace std::chrono_literals;
using autodiff::Gradients;
using collective::Reduction;
using nn::ParameterId;

class Distributed : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    TT_SKIP_WITHOUT_GPU(GetParam());
    if (devices[0] == devices[1] || devices[0] == devices[2]) GTEST_SKIP() << "it needs three GPUs";
  }

  void TearDown() override {
    if (IsSkipped()) return;
    for (const Device& device : devices) close_communication_server(device);
    for (const Device& device : devices) device.synchronize();
  }

  Tensor marked(std::size_t replica, const Floats& values, std::uint64_t id) const {
    return mark(Tensor::from(values, devices[replica]).require_grad(), ParameterId{id});
  }

  Devices devices = devices_in(GetParam(), 3);
};

// There is only one LibTorch device on a CPU.
std::vector<std::string> layouts_of_distinct_devices() {
  std::vector<std::string> names = layouts();
  std::erase(names, "LibTorch");
  return names;
}

INSTANTIATE_TEST_SUITE_P(, Distributed, ::testing::ValuesIn(layouts_of_distinct_devices()),
                         [](const auto& test) { return test.param; });

struct Net : nn::Module {
  explicit Net(const Device& device)
      : first(4, 30, device), second(30, 30, device), last(30, 1, device) {}
  void visit(nn::Visitor& visitor) const override {
    visitor("first", first)("second", second)("last", last);
  }

  Tensor loss(const Tensor& rows) const {
    const Tensor x = rows.to_device(first.weight.value().device());
    const Tensor error = last(tanh(second(tanh(second(first(x)))))) - sum(x, {1}, true);
    return mean(error * error);
  }

  nn::Linear first, second, last;
};

// Replicas that see different rows must equal each other, and one model that sees them all.
void train(const Devices& devices, bool threaded) {
  constexpr int kSteps = 8;
  manual_seed(1);
  const Tensor data = randn({kSteps, 3, 5, 4}, Device::host());
  const Net entire(Device::host());
  start_communication_server(devices, {.bucket_bytes = 200});
  std::vector<Net> nets;
  std::vector<nn::Sgd> optimizers;
  for (const Device& device : devices) {
    mark(nets.emplace_back(device));
    nets.back().load_state(entire.state());  // The marks must outlast this.
    optimizers.emplace_back(nets.back().parameters(), nn::SgdOptions{.learning_rate = 0.1});
  }
  nn::Sgd optimizer(entire.parameters(), {.learning_rate = 0.1});
  for (int step = 0; step < kSteps; ++step) {
    optimizer.step(entire.loss(data[step].reshape({15, 4})).backward());
    if (threaded) {
      on_threads(3, [&](std::size_t i) {
        const Gradients gradients = nets[i].loss(data[{step, i}]).backward();
        sync_collective(devices[i]);
        optimizers[i].step(gradients);
      });
    } else {
      std::vector<Gradients> gradients(3);
      for (std::size_t i = 0; i < 3; ++i) gradients[i] = nets[i].loss(data[{step, i}]).backward();
      for (std::size_t i = 0; i < 3; ++i) optimizers[i].step(gradients[i]);
    }
    for (const auto& [name, expected] : entire.state()) {
      const Tensor first = nets[0].state().at(name);
      for (const Net& net : nets) ASSERT_EQ(values_of(net.state().at(name)), values_of(first));
      ASSERT_LT(max(abs(first.to_device(Device::host()) - expected)).item<float>(), 1e-5) << name;
    }
  }
}

TEST_P(Distributed, OneThreadTrainsEveryReplica) { train(devices, false); }
TEST_P(Distributed, ThreadsTrainAReplicaEach) { train(devices, true); }

TEST_P(Distributed, AGradientIsReducedOverTheReplicasThatUseItAndAllGetIt) {
  for (const Reduction reduction : {Reduction::kMean, Reduction::kSum}) {
    start_communication_server(devices, {.gradients = reduction});
    std::vector<Tensor> everywhere, some;
    std::vector<Gradients> gradients;
    for (std::size_t i = 0; i < 3; ++i) {
      everywhere.push_back(marked(i, {1, 1}, 1));
      some.push_back(marked(i, {1}, 2));
      const Tensor common = sum(everywhere[i]) * (i + 1);
      gradients.push_back((i == 1 ? common : common + (sum(some[i]) * (10 + i))).backward());
    }
    const bool mean = reduction == Reduction::kMean;
    for (std::size_t i = 0; i < 3; ++i) {
      EXPECT_EQ(values_of(gradients[i][everywhere[i]]), Floats(2, mean ? 2 : 6));
      EXPECT_EQ(gradients[i][some[i]].item<float>(), mean ? 11 : 22);
    }
    close_communication_server(devices[1]);
  }
}

TEST_P(Distributed, AReplicaThatUsesNoMarkedParameterStillHasItsPass) {
  start_communication_server(devices);
  const Tensor first = marked(0, {1}, 1);
  const Gradients gradients = sum(first * 4).backward();
  sum(marked(1, {1}, 1) * 2).backward();
  const Tensor unused = marked(2, {1}, 1);
  const Gradients last = sum(ones({1}, devices[2]).require_grad()).backward();
  EXPECT_EQ(gradients[first].item<float>(), 3);
  EXPECT_EQ(last[unused].item<float>(), 3);
  EXPECT_EQ(gradients_from_others(devices[2]).at(ParameterId{1}).item<float>(), 3);
  EXPECT_TRUE(gradients_from_others(devices[0]).empty());
}

TEST_P(Distributed, AHalfPrecisionMeanDoesNotOverflow) {
  const auto large = [&](std::size_t i) { return full({1}, 40000, devices[i], DType::kF16); };
  start_communication_server(devices);
  std::vector<Tensor> weights;
  std::vector<Gradients> gradients;
  std::vector<CollectiveTensor> means;
  for (std::size_t i = 0; i < 3; ++i) {
    weights.push_back(mark(ones({1}, devices[i], DType::kF16).require_grad(), ParameterId{1}));
    const Tensor other = large(i).require_grad();
    gradients.push_back(sum((i == 2 ? other : weights[i]) * large(i)).backward());
    means.push_back(distributed::all_reduce(large(i), Reduction::kMean, devices));
  }
  for (std::size_t i = 0; i < 3; ++i) {
    sync_collective(devices[i]);
    for (const Tensor& mean : {gradients[i][weights[i]], means[i].tensor()}) {
      EXPECT_EQ(mean.dtype(), DType::kF16);
      EXPECT_EQ(mean.item<float>(), 40000);
    }
  }
}

TEST_P(Distributed, AGradientLeavesWhileThePassGoesOn) {
  start_communication_server(devices, {.bucket_bytes = 1});
  const std::vector<DistributedParams> both = {{ParameterId{1}}, {ParameterId{2}}};
  // Only the last replica's pass is a real one, and it fails below its last layer.
  std::vector<CollectiveTensor> early;
  for (std::size_t i = 0; i < 2; ++i) {
    register_sync_parameters(devices[i], both);
    early.push_back(submit_gradient_sync(full({1}, 2.0, devices[i]), both[1]));
  }
  const Tensor saved = full({1}, 5.0, devices[2]);
  const Tensor loss = sum(marked(2, {1}, 1) * saved * marked(2, {1}, 2));
  saved.copy_from(0);
  expect_error(ErrorKind::kRuntime, "changed in place", [&] { loss.backward(); });
  const CollectiveTensor late = submit_gradient_sync(ones({1}, devices[0]), both[0]);
  EXPECT_FALSE(early[0].is_resolved());
  expect_error(ErrorKind::kRuntime, "ended without 1 of the gradients",
               [&] { sync_collective(devices[0]); });
  EXPECT_EQ(early[0].tensor().item<float>(), 3);
  expect_error(ErrorKind::kRuntime, devices[2].name(), [&] { late.tensor(); });
}

TEST_P(Distributed, AllReduceIsUnresolvedUntilSyncAndKeepsItsInputsValues) {
  std::vector<CollectiveTensor> results;
  for (std::size_t i = 0; i < 3; ++i) {
    const Tensor own = full({2}, i + 1.0, devices[i]);
    results.push_back(
        all_reduce(own, Reduction::kMean, {devices[2], devices[i % 2], devices[1 - (i % 2)]}));
    own.copy_from(100);
  }
  for (std::size_t i = 0; i < 3; ++i) {
    expect_error(ErrorKind::kValue, "it is unresolved", [&] { results[i].tensor(); });
    sync_collective(devices[i]);
    EXPECT_EQ(values_of(results[i].tensor()), Floats(2, 2));
  }
}

// y = all_reduce(x * x) twice over, and replica i's loss is (i + 1) y. With x = i + 1 and sums, the
// inner gradient is 3 (1 + 2 + 3), so dx = 36 x. With means it is 2, so dx = 4 x.
TEST_P(Distributed, AllReducesGradientIsTheSameAllReduce) {
  for (const Reduction reduction : {Reduction::kSum, Reduction::kMean}) {
    const auto expected = [&](std::size_t i) {
      return float((reduction == Reduction::kSum ? 36 : 4) * (i + 1));
    };
    const auto leaf = [&](std::size_t i) { return full({}, i + 1.0, devices[i]).require_grad(); };
    on_threads(3, [&](std::size_t i) {
      const Tensor x = leaf(i);
      Tensor y = x * x;
      for (int twice = 0; twice < 2; ++twice) {
        const CollectiveTensor reduced = all_reduce(y, reduction, devices);
        sync_collective(devices[i]);
        y = reduced.tensor();
      }
      EXPECT_EQ((y * (i + 1)).backward()[x].item<float>(), expected(i));
    });

    std::vector<Tensor> x, y;
    for (std::size_t i = 0; i < 3; ++i) {
      x.push_back(leaf(i));
      y.push_back(x[i] * x[i]);
    }
    for (int twice = 0; twice < 2; ++twice) {
      std::vector<CollectiveTensor> reduced;
      reduced.reserve(3);
      for (const Tensor& own : y) reduced.push_back(all_reduce(own, reduction, devices));
      for (std::size_t i = 0; i < 3; ++i) {
        sync_collective(devices[i]);
        y[i] = reduced[i].tensor();
      }
    }
    std::vector<Gradients> gradients;
    for (std::size_t i = 0; i < 3; ++i) {
      gradients.push_back(autodiff::backward(y[i] * (i + 1), {.keep_graph = true}));
      if (i == 0)
        expect_error(ErrorKind::kValue, "call backward for each", [&] { gradients[0][x[0]]; });
    }
    // The same again, as one pass over all three.
    const Gradients joint =
        (y[0] + (y[1] * 2).to_device(devices[0]) + (y[2] * 3).to_device(devices[0])).backward();
    for (std::size_t i = 0; i < 3; ++i) {
      EXPECT_EQ(gradients[i][x[i]].item<float>(), expected(i));
      EXPECT_EQ(joint[x[i]].item<float>(), expected(i));
    }
  }
}

TEST_P(Distributed, ReplicasThatDisagreeAllHearOfItAndGoOn) {
  start_communication_server(devices);
  const auto step = [&](std::size_t odd_length) {
    std::vector<std::pair<Tensor, Gradients>> passes;
    for (std::size_t i = 0; i < 3; ++i) {
      const Tensor weight = marked(i, Floats(i == 1 ? odd_length : 2, 1), 7);
      passes.emplace_back(weight, sum(weight).backward());
    }
    return passes;
  };
  for (const auto& [weight, gradients] : step(3))
    expect_error(ErrorKind::kValue, "disagree on the parameter 7", [&] { gradients[weight]; });
  for (const auto& [weight, gradients] : step(2))
    EXPECT_EQ(values_of(gradients[weight]), Floats(2, 1));
  const Tensor twin = marked(0, {1}, 7);
  expect_error(ErrorKind::kValue, "two parameters on",
               [&] { sum(twin + marked(0, {1}, 7)).backward()[twin]; });
}

TEST_P(Distributed, AReplicaThatNeverComesIsNamed) {
  start_communication_server(devices, {.timeout = 1s});
  const Tensor weight = marked(0, {1}, 1);
  const Gradients gradients = sum(weight).backward();
  sum(marked(2, {1}, 1)).backward();
  expect_error(ErrorKind::kPeer, "has waited 1 s for " + devices[1].name(),
               [&] { gradients[weight]; });
  expect_error(ErrorKind::kPeer, "has waited 1 s", [&] { sum(marked(1, {1}, 1)).backward(); });
}

TEST(DistributedRefusals, EachHasItsOwnMessage) {
  using enum ErrorKind;
  const Devices devices = devices_in("OneSession", 2);
  const Tensor leaf = ones({2}, devices[0]).require_grad();
  const Tensor on_host = ones({2}, Device::host()).require_grad();
  start_communication_server({});
  EXPECT_EQ(params(leaf), std::nullopt);
  EXPECT_EQ(params(mark(leaf, ParameterId{3})), DistributedParams{ParameterId{3}});
  EXPECT_EQ(params(on_host), std::nullopt);
  expect_error(kUnsupported, "mark: collectives are unavailable", [&] { mark(on_host, {}); });
  expect_error(kValue, "autodiff disabled", [&] { mark(ones({2}, devices[0]), {}); });
  expect_error(kValue, "autodiff disabled", [&] { params(ones({2}, devices[0])); });
  expect_error(kValue, "is not a leaf", [&] { mark(leaf * 2, {}); });
  expect_error(kValue, "has no communication server", [&] { sum(leaf).backward(); });
  unmark(leaf);
  EXPECT_EQ(values_of(sum(leaf).backward()[leaf]), Floats(2, 1));

  expect_error(kUnsupported, "unavailable on host",
               [&] { start_communication_server({Device::host()}); });
  expect_error(kValue, "listed twice",
               [&] { start_communication_server({devices[0], devices[0]}); });
  expect_error(kValue, "Sum or Mean",
               [&] { start_communication_server(devices, {.gradients = Reduction::kMax}); });
  if (std::ranges::count(device_names(), "LibTorch") > 0)
    expect_error(kValue, "all LibTorch's or none",
                 [&] { start_communication_server({devices[0], device_named("LibTorch")}); });
  expect_error(kUnsupported, "unavailable on host",
               [&] { (void)all_reduce(on_host, Reduction::kSum, {Device::host()}); });
  expect_error(kType, "float tensors", [&] {
    (void)all_reduce(ones({1}, devices[0], DType::kI32), Reduction::kSum, devices);
  });
  expect_error(kValue, "not among the devices",
               [&] { (void)all_reduce(leaf, Reduction::kSum, {devices[1]}); });
  start_communication_server(devices);
  expect_error(kValue, "already has one", [&] { start_communication_server(devices); });
  expect_error(kValue, "announce it with register_sync_parameters",
               [&] { (void)submit_gradient_sync(leaf, {}); });
  register_sync_parameters(devices[0], {{}});
  const CollectiveTensor orphan = submit_gradient_sync(leaf, {});
  submit_sync_collective(devices[0]);
  close_communication_server(devices[1]);
  EXPECT_FALSE(orphan.is_resolved());
}

TEST(DistributedMarks, OutlastFreezingAndMoving) {
  const Device device = device_named("Remote");
  const nn::Linear layer(2, 2, device);
  layer.bias.set_trainable(false);
  mark(layer);
  EXPECT_FALSE(layer.bias.value().requires_grad());
  const auto before = params(layer.weight);
  layer.set_trainable(false);
  layer.to_device(Device::host());
  layer.set_trainable(true);
  layer.to_device(device);
  EXPECT_TRUE(before && params(layer.bias));
  EXPECT_EQ(params(layer.weight), before);
  EXPECT_NE(params(layer.bias), before);
}

TEST(DistributedOnServers, AStepCostsNoRoundTrip) {
  const Devices devices = devices_in("ThreeServers", 3);
  start_communication_server(devices);
  const std::uint64_t before = devices[0].stats().round_trips;
  std::vector<std::pair<Tensor, Gradients>> passes;
  for (const Device& device : devices) {
    const Tensor weight = mark(ones({5}, device).require_grad(), {});
    passes.emplace_back(weight, sum(weight * 2).backward());
  }
  sync_collective(devices[0]);
  const Tensor gradient = passes[0].second[passes[0].first];
  EXPECT_EQ(devices[0].stats().round_trips, before);
  close_communication_server(devices[0]);
  EXPECT_EQ(values_of(gradient), Floats(5, 2));
}

}  // namespace
}  // namespace teletensor::testing
