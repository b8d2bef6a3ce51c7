// What is particular to the GPU backend, on real or simulated GPUs. The conformance suite checks
// the Host device against ATen, and here it is the reference for shapes that suite doesn't reach.

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

#include "shared/backends/backend.h"
#include "shared/backends/device_list.h"
#include "shared/backends/plugin.h"
#include "tests/cpp/library/groups.h"
#include "tests/gpu/simulator/faults.h"
#include "tests/gpu/simulator_files.h"

namespace teletensor::testing {
namespace {

using namespace std::chrono_literals;
using namespace collective;
using Tensors = std::vector<Tensor>;
using enum DType;

class GpuOps : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    TT_SKIP_WITHOUT_GPU(GetParam());
    manual_seed(0);
  }

  // Few distinct values, so that there are ties and every sum is exact.
  Tensor small(const Shape& shape, DType dtype) const {
    return randint(-3, 4, shape, host).astype(dtype);
  }

  // The tolerance is relative to the largest result.
  void expect_same(const Tensors& inputs, const std::function<Tensor(const Tensors&)>& compute,
                   double tolerance = 0) const {
    Tensors moved;
    for (const Tensor& input : inputs) moved.push_back(input.to_device(local()));
    const Tensor wanted = compute(inputs);
    const Tensor found = compute(moved);
    ASSERT_EQ(found.shape(), wanted.shape());
    ASSERT_EQ(found.dtype(), wanted.dtype());
    const std::vector<double> a = found.to_vector<double>();
    const std::vector<double> b = wanted.to_vector<double>();
    const double bound = tolerance == 0 ? 0 : tolerance * max(abs(wanted)).item<double>();
    for (std::size_t i = 0; i < a.size(); ++i) {
      if (a[i] == b[i] || std::abs(a[i] - b[i]) <= bound || (std::isnan(a[i]) && std::isnan(b[i])))
        continue;
      FAIL() << "element " << i << " is " << a[i] << ", not " << b[i];
    }
  }

  Device local(unsigned index = 0) const { return Device::plugin(kind, index); }

  std::string kind = kind_in(GetParam());
  Device host = Device::host();
};

#define ON_EACH_VENDOR(Suite)                                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("Cuda", "Rocm"), \
                           [](const auto& test) { return test.param; })

ON_EACH_VENDOR(GpuOps);

// Fibers for single threads, warps and blocks, whole and in parts, along and across memory.
constexpr std::array<std::array<std::int64_t, 2>, 5> kFibers = {
    {{1, 40000}, {3, 5000}, {70, 100}, {40, 1100}, {9000, 17}}};

TEST_P(GpuOps, FoldsScansAndSortsAgreeForEveryKindOfFiber) {
  for (const DType dtype : {kF32, kF64, kBF16, kI8, kI64, kU64}) {
    for (const auto [rows, columns] : kFibers) {
      Tensor x = small({rows, columns}, dtype);
      if (dtype == kF32) x = where(rand(x.shape(), host) < 1e-4, NAN, x * -1);  // With -0.
      for (const std::int64_t axis : {0, 1}) {
        SCOPED_TRACE(concat(dtype, " [", rows, ", ", columns, "] along ", axis));
        expect_same({x}, [=](const Tensors& in) { return sum(in[0], {axis}); });
        expect_same({x}, [=](const Tensors& in) { return argmin(in[0], axis); });
        expect_same({x}, [=](const Tensors& in) { return cumsum(in[0], axis); });
        expect_same({x}, [=](const Tensors& in) { return cummax(in[0], axis).indices; });
        expect_same({x}, [=](const Tensors& in) { return argsort(in[0], axis, axis == 0); });
      }
      expect_same({x}, [](const Tensors& in) { return topk(in[0], 5).indices; });
      expect_same({x}, [](const Tensors& in) { return max(in[0].transpose()); });
    }
  }
}

TEST_P(GpuOps, SoftmaxAndNormsAgreeForEveryKindOfFiber) {
  for (const auto [rows, columns] : kFibers) {
    const Tensor x = randn({rows, columns}, host) + 100;
    expect_same({x}, [](const Tensors& in) { return softmax(in[0], 0); }, 1e-5);
    expect_same({x}, [](const Tensors& in) { return log_softmax(in[0], 1); }, 1e-5);
    expect_same({x}, [](const Tensors& in) { return layer_norm(in[0], in[0][0]); }, 1e-5);
  }
}

TEST_P(GpuOps, RepeatedIndicesScatterInTheirOrder) {
  for (const DType dtype : {kF32, kI16, kBool}) {
    for (const Combine how : {Combine::kReplace, Combine::kAdd}) {
      expect_same({small({50, 7}, dtype), randint(0, 50, {900}, host), small({900, 7}, dtype)},
                  [=](const Tensors& in) { return select_assign(in[0], 0, in[1], in[2], how); });
    }
  }
}

TEST_P(GpuOps, ABadIndexAmongManyIsAnErrorAndTheGpuGoesOn) {
  const Device gpu = local();
  const Tensor x = ones({99}, gpu);
  const Tensor indices = arange(100, gpu);
  expect_error(ErrorKind::kIndex, "gather: an axis of size 99 has no index 99",
               [&] { gather(x, 0, indices); });
  expect_error(ErrorKind::kIndex, "scatter: an axis of size 99 has no index 99",
               [&] { scatter(x, 0, indices, ones({100}, gpu)); });
  EXPECT_EQ(sum(x).item<float>(), 99);
}

TEST_P(GpuOps, PacksHandleEveryOffsetRemainderAndBroadcast) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    const Tensor x = small({4, 48}, dtype);
    for (const std::int64_t first : {0, 1, 4, 8}) {
      for (const std::int64_t length : {16, 21}) {
        const auto part = [=](const Tensor& entire) {
          return entire[{Slice(), Slice(first, first + length)}];
        };
        expect_same({x}, [=](const Tensors& in) { return part(in[0]) * part(in[0])[1]; });
        expect_same({x},
                    [=](const Tensors& in) { return part(in[0]) < in[0][{Slice(), Slice(0, 1)}]; });
        expect_same({x}, [=](const Tensors& in) { return 2 - part(in[0])[2]; });
        expect_same({x}, [=](const Tensors& in) { return abs(part(in[0])[0]).astype(kF16); });
        expect_same({x}, [=](const Tensors& in) { return concatenate({part(in[0]), in[0]}, 1); });
      }
    }
  }
}

TEST_P(GpuOps, AProductTakesMoreMatricesThanAGridHolds) {
  expect_same({small({70000, 2, 2}, kF32), small({2, 2}, kF32)},
              [](const Tensors& in) { return matmul(in[1], in[0].transpose(-1, -2)); });
}

TEST_P(GpuOps, AttentionAgreesWhenFusedAndInBlocks) {
  const auto attend = [](const Tensors& in) {
    const auto heads_first = [](const Tensor& x) { return x.transpose(1, 2); };
    return attention(heads_first(in[0]), heads_first(in[1]), heads_first(in[0]), {.causal = true});
  };
  expect_same({randn({2, 1030, 2, 8}, host, kF16), randn({2, 1030, 2, 8}, host, kF16)}, attend,
              4e-3);
  // The last block is of 15 queries.
  expect_same(
      {randn({4104, 1}, host), rand({4104}, host) < 0.5},
      [](const Tensors& in) {
        return attention(in[0], in[0], in[0], {.mask = in[1], .causal = true});
      },
      1e-4);
}

TEST_P(GpuOps, RandomNumbersAreThoseOfTheCpu) {
  for (const DType dtype : {kF16, kBF16, kF32, kF64}) {
    const auto drawing = [](const auto& draw) {
      return [draw](const Tensors& in) {
        manual_seed(7);
        return draw(in[0].device());
      };
    };
    const Tensors place = {zeros({}, host)};
    expect_same(place, drawing([=](const Device& on) { return rand({1001}, on, dtype); }));
    expect_same(place, drawing([=](const Device& on) { return randint(-9, 99, {1001}, on); }));
    // A GPU's logarithm and cosine may differ in their last bits.
    expect_same(place, drawing([=](const Device& on) { return randn({1001}, on, dtype); }),
                info(dtype).size_bytes == 2 ? 8e-3 : 1e-6);
  }
}

TEST_P(GpuOps, ReachElementsPast2To31) {
  if (gpus_are_simulated(kind)) GTEST_SKIP() << "a simulated GPU is too small";
  constexpr std::int64_t kRows = (1 << 16) + 1;
  const Tensor x = (arange(kRows, local()) == kRows - 1).astype(kU8).reshape({kRows, 1});
  const Tensor all = x.expand({kRows, 1 << 15}).clone();
  EXPECT_EQ(argmax(all).item<std::int64_t>(), std::int64_t{1} << 31);
  EXPECT_EQ(max(flip(all, {0}).transpose().clone()[{Slice(), 0}]).item<int>(), 1);
  EXPECT_EQ(max((all + all)[-1]).item<int>(), 2);
}

class GpuMemory : public GpuOps {};

ON_EACH_VENDOR(GpuMemory);

TEST_P(GpuMemory, UploadsOfEverySizeStayInOrderWithTheOpsAroundThem) {
  Tensors sums;
  std::vector<std::int64_t> wanted;
  for (std::int64_t round = 0; round < 24; ++round) {
    const std::int64_t length = (round % 3 == 0 ? 3 : round % 3 == 1 ? 20011 : 600011) + round;
    const Tensor x = Tensor::from(std::vector<std::int64_t>(length, round), local());
    sums.push_back(sum(x));
    wanted.push_back(length * round);
  }
  EXPECT_EQ(stack(sums).to_vector<std::int64_t>(), wanted);
  expect_same({randint(0, 256, {(20 << 20) + 1}, host, kU8)},
              [](const Tensors& in) { return in[0]; });
}

TEST_P(GpuMemory, ACopyBetweenGpusSeesEarlierOpsAndNoLaterOnes) {
  for (unsigned other = 1; other < gpu_count(kind); ++other) {
    const Tensor x = arange(1000, local());
    const Tensor moved = x[Slice(1, {}, 2)].to_device(local(other));
    x.copy_from(0);
    EXPECT_EQ(sum(x).item<std::int64_t>(), 0);
    EXPECT_EQ(sum(moved).item<std::int64_t>(), 500 * 500);
  }
  if (gpu_count(kind) < 2) GTEST_SKIP() << "there is only one GPU";
}

TEST_P(GpuMemory, RunningOutIsAnErrorOfThatOpAlone) {
  for (const std::string& name : {GetParam(), "Remote" + GetParam()}) {
    const Tensor x = ones({4}, device_named(name));
    expect_error(ErrorKind::kOutOfMemory, "out of memory on " + kind + ":0: asked for 4.0 TiB",
                 [&] { values_of(x[0].expand({std::int64_t{1} << 40}).clone()[0]); });
    EXPECT_EQ(sum(x).item<float>(), 4);
  }
}

TEST_P(GpuMemory, NewMemoryHasNoEarlierBytes) {
  const std::unique_ptr<Backend> backend =
      load_plugin(kind).make_backend({.devices = parse_devices(kind)});
  std::string bytes(1000, 'x');
  backend->write(*backend->allocate({}, bytes.size()), 0, bytes);
  backend->read(*backend->allocate({}, bytes.size()), 0, bytes);
  EXPECT_EQ(bytes, std::string(1000, '\0'));
}

TEST_P(GpuMemory, ASessionsLimitCoversScratch) {
  const LocalServer server({{"--memory=128MiB"}, kind});
  const Tensor x = zeros({100 << 20}, Device::remote(server.link()), kU8);
  expect_error(ErrorKind::kOutOfMemory, "that your limit allows for tensors and scratch",
               [&] { values_of(topk(x, 1).indices); });
  EXPECT_EQ(x[-1].item<int>(), 0);
}

// What each of a server's sessions has reserved.
std::vector<std::int64_t> reserved_mib(const LocalServer& server) {
  const std::string command = concat("teletensor status --json --state ", server.state());
  // NOLINTNEXTLINE(bugprone-command-processor,cert-env33-c): the path is the test's own
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(command.c_str(), "r"), pclose);
  const nlohmann::json status = nlohmann::json::parse(output.get());
  std::vector<std::int64_t> sizes;
  for (const nlohmann::json& session : status.at("sessions"))
    sizes.push_back(session.at("reserved_memory_bytes").get<std::int64_t>() >> 20);
  return sizes;
}

TEST_P(GpuMemory, FreedMemoryGoesToTheUsersNextSessionAndThenBackToTheGpu) {
  const LocalServer server({{"--memory=400MiB"}, kind});
  Devices sessions;
  for (int i = 0; i < 3; ++i)
    sessions.push_back(Device::remote(server.link(), {.own_session = true}));
  for (const Device& session : sessions) {
    Tensor large = Tensor::from(std::vector<std::uint8_t>(380 << 20, 1), session);
    EXPECT_EQ(large[-1].item<int>(), 1);
    session.synchronize();
    const std::vector<std::int64_t> sizes = reserved_mib(server);
    EXPECT_GE(std::ranges::max(sizes), 380);
    EXPECT_LE(std::reduce(sizes.begin(), sizes.end()), 400 + 256);
    large = zeros({}, session);
    session.synchronize();
  }
  for (int i = 0; i < 100 && std::ranges::max(reserved_mib(server)) > 64; ++i)
    std::this_thread::sleep_for(200ms);
  EXPECT_LE(std::ranges::max(reserved_mib(server)), 64);
}

TEST_P(GpuMemory, ABadIndexOnAServerSpoilsOnlyWhatFollowsFromIt) {
  const Device gpu = device_named("Remote" + GetParam());
  const Tensor x = ones({99}, gpu);
  const Tensor total = zeros({}, gpu);
  const Tensor bad = gather(x, 0, arange(100, gpu)) + 1;
  const Tensor good = gather(x, 0, arange(99, gpu)) + 1;
  total.copy_from(sum(bad));
  expect_error(ErrorKind::kIndex, "has no index 99", [&] { values_of(good); });
  EXPECT_EQ(values_of(good), Floats(99, 2));
  expect_error(ErrorKind::kIndex, "earlier error", [&] { values_of(bad); });
}

class RocmBlocks : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!gpus_are_simulated("rocm")) GTEST_SKIP() << "it takes a GPU that nothing else uses";
    backend = load_plugin("rocm").make_backend({{{"rocm", 4}}});
    backend->warm_up({});
    backend->release_cached_memory();
    backend->reset_peak_memory({});
  }

  void TearDown() override {
    if (backend) backend->limit_memory({}, std::numeric_limits<std::uint64_t>::max());
  }

  MemoryUse use() const { return backend->memory_use({}).value_or(MemoryUse()); }

  std::unique_ptr<Backend> backend;
};

TEST_F(RocmBlocks, AreReusedByTheNextStepAndGivenBackOnRequest) {
  constexpr std::uint64_t kMiB = 1 << 20;
  for (std::uint64_t step = 0; step < 5; ++step) {
    const auto small = backend->allocate({}, 4 + step);
    const auto large = backend->allocate({}, (3 * kMiB) - step);
    EXPECT_EQ(use().reserved_bytes, (3 * kMiB) + 4096);
  }
  // A small tensor never holds a large block.
  const std::array held = {backend->allocate({}, 4), backend->allocate({}, 4)};
  backend->release_cached_memory();
  EXPECT_EQ(use().reserved_bytes, 2 * 4096);
}

TEST_F(RocmBlocks, OfAGrowingTensorDoNotFillTheGpu) {
  for (std::uint64_t mib = 1; mib <= 40; ++mib) backend->allocate({}, mib << 20);
  EXPECT_LE(use().peak_reserved_bytes, (4 * 40 + 64) << 20);  // All of them would be over 800.
}

TEST_F(RocmBlocks, StayWithinTheLimitWhetherFreedOrTiny) {
  constexpr std::uint64_t kLimit = 1 << 20;
  backend->limit_memory({}, kLimit);
  for (std::uint64_t kib = 600; kib <= 1000; kib += 100) backend->allocate({}, kib << 10);
  std::vector<std::unique_ptr<Buffer>> held(kLimit / 4096);
  for (auto& buffer : held) buffer = backend->allocate({}, 1);
  expect_error(ErrorKind::kOutOfMemory, "your limit", [&] { backend->allocate({}, 1); });
  EXPECT_EQ(use().peak_reserved_bytes, kLimit);
}

TEST(RocmFigures, AreTheDriversInPytorchsUnits) {
  if (!gpus_are_simulated("rocm")) GTEST_SKIP() << "it writes the driver's files";
  const char* const root = std::getenv("SIMULATED_ROOT");
  ASSERT_NE(root, nullptr);
  const auto sensors =
      std::filesystem::path(root) / "sys/bus/pci/devices/0000:c4:00.0/hwmon/hwmon7";
  std::filesystem::create_directories(sensors);
  // Only the second of each pair of sensors has a number.
  std::ofstream(sensors / "temp1_input") << "N/A\n";
  std::ofstream(sensors / "temp2_input") << "61000\n";
  std::ofstream(sensors / "power1_input") << "412000000\n";
  std::ofstream(sensors / "freq1_input") << "2100000000\n";
  Figures figures = load_plugin("rocm").measure_device(3);
  EXPECT_EQ(figures["temperature"], 61);
  EXPECT_EQ(figures["power_draw"], 412000);
  EXPECT_EQ(figures["sm_clock"], 2100);
  EXPECT_FALSE(figures.contains("utilization"));
  EXPECT_EQ(load_plugin("rocm").free_memory_bytes(3), std::nullopt);
}

class GpuFaults : public GpuOps {
 protected:
  void SetUp() override {
    if (!gpus_are_simulated(kind)) GTEST_SKIP() << "only simulated GPUs fail on demand";
  }

  static std::vector<Pending> sums(const std::vector<Peer>& peers, std::int64_t length) {
    std::vector<Pending> pending;
    pending.reserve(peers.size());
    for (const Peer& peer : peers)
      pending.push_back(all_reduce(peer, ones({length}, peer.device())));
    return pending;
  }
};

ON_EACH_VENDOR(GpuFaults);

TEST_P(GpuFaults, FreedMemoryIsWaitedForWhenTheGpuIsFull) {
  const std::unique_ptr<Backend> backend = load_plugin(kind).make_backend({{{kind, 5}}});
  constexpr std::uint64_t kOverHalf = simulator::kMemoryBytes / 2;
  backend->allocate({}, kOverHalf);
  const std::unique_ptr<Buffer> held = backend->allocate({}, kOverHalf);
  expect_error(ErrorKind::kOutOfMemory, "1.0 GiB in use here and 1008.0 MiB of 2.0 GiB free",
               [&] { backend->allocate({}, kOverHalf); });
}

TEST_P(GpuFaults, AStickyErrorEndsItsSessionAndNoOther) {
  const Device victim = Device::remote(gpu_server(kind).link(), {.own_session = true});
  const Tensor others = ones({3}, device_named("Remote" + GetParam()));
  const std::vector<std::uint8_t> bytes(simulator::kRuinousBytes.begin(),
                                        simulator::kRuinousBytes.end());
  const std::string message = expect_error(ErrorKind::kSessionEnded, "an illegal memory access",
                                           [&] { values_of(Tensor::from(bytes, victim)); });
  EXPECT_TRUE(message.ends_with("connect again")) << message;
  EXPECT_EQ(sum(others).item<float>(), 3);
}

TEST_P(GpuFaults, NcclJoinsDistinctGpusAndLeavesSharedOnesToTheSchedule) {
  for (const std::string& layout : {GetParam(), GetParam() + "Sessions"}) {
    const Devices three = devices_in(layout, 3);
    const Devices sharing = {three[0], three[1],
                             layout == GetParam() ? three[0] : device_named("Remote" + GetParam())};
    for (const Devices& devices : {three, sharing}) {
      const std::ptrdiff_t before = count_files("rank-");
      const std::vector<Peer> peers = register_peers(devices);
      for (const Pending& pending : sums(peers, 5))
        EXPECT_EQ(values_of(pending.wait()), Floats(5, 3));
      EXPECT_EQ(count_files("rank-") - before, devices == three ? 3 : 0) << layout;
    }
  }
}

TEST_P(GpuFaults, TheSchedulesTakeOverWhereNcclFailsToStart) {
  const std::ofstream file(simulator_folder() / simulator::kNoNcclFile);
  for (const std::string& layout : {GetParam(), GetParam() + "Sessions"}) {
    const std::vector<Peer> peers = register_peers(devices_in(layout, 3));
    for (const std::int64_t length : {std::int64_t{5}, simulator::kFailingCount}) {
      for (const Pending& pending : sums(peers, length))
        EXPECT_EQ(values_of(pending.wait()), Floats(length, 3)) << layout;
    }
  }
  std::filesystem::remove(simulator_folder() / simulator::kNoNcclFile);
}

TEST_P(GpuFaults, AllGatherAndReduceScatterAreNcclsOwnCalls) {
  for (const std::string& layout : {GetParam(), GetParam() + "Sessions"}) {
    const std::ptrdiff_t before = count_files("gathered-") + count_files("scattered-");
    const std::vector<Peer> peers = register_peers(devices_in(layout, 3));
    on_threads(3, [&](std::size_t rank) {
      const Tensor own = ones({2}, peers[rank].device()) * double(rank);
      const Tensor all = all_gather(peers[rank], own).wait();
      EXPECT_EQ(values_of(all), Floats({0, 0, 1, 1, 2, 2}));
      EXPECT_EQ(values_of(reduce_scatter(peers[rank], all).wait()), Floats(2, 3.0F * float(rank)));
    });
    EXPECT_EQ(count_files("gathered-") + count_files("scattered-") - before, 6) << layout;
  }
}

// The simulator ends the process if two communicators run on a GPU at once, or if a thread makes a
// blocking call while a launch has reached only some of its GPUs.
TEST_P(GpuFaults, GroupsOnTheSameGpusTakeTurnsAmidOtherOps) {
  for (const std::string& layout : {GetParam(), GetParam() + "Sessions"}) {
    const Devices devices = devices_in(layout, 3);
    const std::array groups = {register_peers(devices),
                               register_peers(devices, {}, {.name = "other"})};
    on_threads(3, [&](std::size_t rank) {
      for (std::int64_t length = 1; length <= 20; ++length) {
        const Tensor x = ones({length}, devices[rank]);
        // Once, the peers start the two calls in different orders.
        const std::size_t first = length == 10 ? rank % 2 : 0;
        const Pending one = all_reduce(groups.at(first)[rank], x * double(first + 1));
        const Pending other = all_reduce(groups.at(1 - first)[rank], x * double(2 - first));
        EXPECT_EQ(sum(x + 1).item<float>(), 2 * length);
        EXPECT_EQ(values_of(one.wait()), Floats(length, 3.0F * float(first + 1)));
        EXPECT_EQ(values_of(other.wait()), Floats(length, 3.0F * float(2 - first)));
      }
    });
  }
}

TEST_P(GpuFaults, AnErrorOrADeadlineInNcclReachesEveryPeerAndAbortsIt) {
  for (const std::string& layout : {GetParam(), GetParam() + "Sessions"}) {
    const Devices devices = devices_in(layout, 3);
    for (const auto& [length, part] :
         {std::pair(simulator::kFailingCount, "CCL failed"),
          std::pair(simulator::kEndlessCount, "no progress for 2 s")}) {
      const std::ptrdiff_t before = count_files("gone-");
      const std::vector<Peer> peers = register_peers(devices, {}, {.timeout = 2s});
      for (const Pending& pending : sums(peers, length))
        expect_error(ErrorKind::kPeer, part, [&] { pending.wait(); });
      EXPECT_GE(count_files("gone-") - before, 3) << layout;
    }
    const std::vector<Peer> peers = register_peers(devices);
    for (const Pending& pending : sums(peers, 5))
      EXPECT_EQ(values_of(pending.wait()), Floats(5, 3));
  }
}

}  // namespace
}  // namespace teletensor::testing
