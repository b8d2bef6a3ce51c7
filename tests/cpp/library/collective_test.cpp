#include <numeric>

#include "tests/cpp/library/groups.h"

namespace teletensor::testing {
namespace {

using namespace collective;
using Peers = std::vector<Peer>;

TT_IN_EACH_LAYOUT(Collective);

Floats values_of_peer(std::size_t peer, std::size_t length) {
  Floats values(length);
  for (std::size_t i = 0; i < length; ++i)
    values[i] = float((((peer + 2) * (i + 3)) + (peer * peer)) % 17) - 8;
  return values;
}

Floats sum_over(std::size_t peers, std::size_t length) {
  Floats sum(length);
  for (std::size_t peer = 0; peer < peers; ++peer)
    std::ranges::transform(sum, values_of_peer(peer, length), sum.begin(), std::plus());
  return sum;
}

Tensor tensor_of(const Peers& peers, std::size_t i, const Shape& shape) {
  const std::int64_t length =
      std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  return Tensor::from(values_of_peer(i, length), shape, peers[i].device());
}

// One thread makes every peer's call, the last peer's first, and then waits for each.
std::vector<Tensor> on_all(const Peers& peers, const std::function<Pending(std::size_t)>& call) {
  std::vector<Pending> pending;
  for (std::size_t i = peers.size(); i-- > 0;) pending.insert(pending.begin(), call(i));
  std::vector<Tensor> results(peers.size());
  std::ranges::transform(pending, results.begin(), &Pending::wait);
  return results;
}

CollectiveConfig with_strategies(Strategy local, Strategy global) {
  const auto rooted = [](Strategy strategy) {
    return strategy == Strategy::ring() ? Strategy::tree(4) : strategy;
  };
  return {1, local, rooted(local), rooted(local), global, rooted(global), rooted(global)};
}

TEST_P(Collective, EveryStrategyGivesTheSameResults) {
  const std::array strategies = {Strategy::centralized(), Strategy::tree(1), Strategy::tree(2),
                                 Strategy::ring(), Strategy::automatic()};
  for (std::size_t pair = 0; pair < (GetParam() == "ThreeServers" ? 25 : 5); ++pair) {
    const CollectiveConfig config =
        with_strategies(strategies.at(pair % 5), strategies.at(pair / 5));
    SCOPED_TRACE(concat(config));
    const Peers peers = register_peers(devices_in(GetParam(), 6), config);
    for (const std::int64_t length : {0, 1, 5, 70001}) {
      const std::size_t root = (pair + length) % 6;
      const auto own = [&](std::size_t i) { return tensor_of(peers, i, {length}); };
      const auto sums = on_all(peers, [&](std::size_t i) { return all_reduce(peers[i], own(i)); });
      const auto reduced = on_all(peers, [&](std::size_t i) {
        return reduce(peers[i], own(i), Reduction::kSum, PeerId(root));
      });
      const auto copies = on_all(peers, [&](std::size_t i) {
        return i == root ? broadcast(peers[i], own(i)) : broadcast(peers[i], peers[i].device());
      });
      const Floats sum = sum_over(6, length);
      for (std::size_t i = 0; i < 6; ++i) {
        ASSERT_TRUE(values_of(sums[i]) == sum);
        ASSERT_TRUE(i == root ? values_of(reduced[i]) == sum : !reduced[i].defined());
        ASSERT_TRUE(values_of(copies[i]) == values_of_peer(root, length));
        ASSERT_EQ(copies[i].device(), peers[i].device());
      }
    }
  }
}

TEST_P(Collective, PartsAreGatheredScatteredAndExchanged) {
  const Peers peers = register_peers(devices_in(GetParam(), 6));
  const auto gathered = on_all(
      peers, [&](std::size_t i) { return all_gather(peers[i], tensor_of(peers, i, {2, 3})); });
  const auto scattered = on_all(
      peers, [&](std::size_t i) { return reduce_scatter(peers[i], tensor_of(peers, i, {12, 2})); });
  const auto scalars = on_all(peers, [&](std::size_t i) {
    return all_gather(peers[i], full({}, i, peers[i].device(), DType::kU8));
  });
  // Peer i sends peer j (i + j) % 3 rows of [i, j].
  std::vector<Pending> exchanged;
  Floats joined;
  for (std::size_t i = 0; i < 6; ++i) {
    Shape rows;
    Floats pairs;
    for (std::size_t j = 0; j < 6; ++j) {
      rows.push_back(std::int64_t(i + j) % 3);
      for (int row = 0; row < rows.back(); ++row) pairs.insert(pairs.end(), {float(i), float(j)});
    }
    exchanged.push_back(all_to_all(peers[i], Tensor::from(pairs, {6, 2}, peers[i].device()), rows));
    std::ranges::copy(values_of_peer(i, 6), std::back_inserter(joined));
  }
  const Floats sum = sum_over(6, 24);
  for (std::int64_t j = 0; j < 6; ++j) {
    EXPECT_EQ(gathered[j].shape(), (Shape{12, 3}));
    EXPECT_EQ(values_of(gathered[j]), joined);
    EXPECT_EQ(values_of(scalars[j]), (Floats{0, 1, 2, 3, 4, 5}));
    EXPECT_EQ(scattered[j].shape(), (Shape{2, 2}));
    EXPECT_EQ(values_of(scattered[j]), Floats(sum.begin() + (4 * j), sum.begin() + (4 * j) + 4));
    Shape rows;
    Floats pairs;
    for (std::int64_t i = 0; i < 6; ++i) {
      rows.push_back((i + j) % 3);
      for (int row = 0; row < rows.back(); ++row) pairs.insert(pairs.end(), {float(i), float(j)});
    }
    EXPECT_EQ(exchanged[j].received_rows(), rows);
    EXPECT_EQ(exchanged[j].wait().shape(), (Shape{6, 2}));
    EXPECT_EQ(values_of(exchanged[j].wait()), pairs);
  }
}

TEST_P(Collective, ReceiversLearnTheShapeAndDTypeOfAStridedTensor) {
  const Peers peers = register_peers(devices_in(GetParam(), 3));
  const Tensor source = arange(6, peers[1].device(), DType::kI16).reshape({2, 3}).transpose();
  const Pending second = recv(peers[2], PeerId{1}, 2);
  const Pending first = recv(peers[2], PeerId{1}, 1);
  send(peers[1], source[0], PeerId{2}, 1).wait();
  EXPECT_FALSE(second.ready());
  send(peers[1], source, PeerId{2}, 2).wait();
  EXPECT_EQ(values_of(first.wait()), (Floats{0, 3}));
  std::vector<Tensor> copies = on_all(peers, [&](std::size_t i) {
    return i == 1 ? broadcast(peers[i], source) : broadcast(peers[i], peers[i].device());
  });
  copies.push_back(second.wait());
  for (const Tensor& copy : copies) {
    EXPECT_EQ(copy.shape(), (Shape{3, 2}));
    EXPECT_EQ(copy.dtype(), DType::kI16);
    EXPECT_EQ(values_of(copy), (Floats{0, 3, 1, 4, 2, 5}));
  }
}

TEST_P(Collective, EveryPeerHoldsTheSameBitsInEachFloatDType) {
  const Peers peers = register_peers(devices_in(GetParam(), 5),
                                     with_strategies(Strategy::ring(), Strategy::ring()));
  for (const auto& [dtype, tolerance] :
       {std::pair(DType::kF16, 0.01), std::pair(DType::kBF16, 0.08), std::pair(DType::kF32, 1e-6),
        std::pair(DType::kF64, 1e-6)}) {
    const auto means = on_all(peers, [&](std::size_t i) {
      return all_reduce(peers[i], (tensor_of(peers, i, {101}) / 7).astype(dtype), Reduction::kMean);
    });
    const std::vector<double> first = means[0].to_vector<double>();
    for (const Tensor& mean : means) EXPECT_EQ(mean.to_vector<double>(), first);
    for (std::size_t i = 0; i < first.size(); ++i)
      ASSERT_NEAR(first[i], sum_over(5, 101)[i] / 35, tolerance);
  }
}

TEST_P(Collective, AHalfPrecisionMeanDoesNotOverflow) {
  const Peers peers = register_peers(devices_in(GetParam(), 2), {});
  const auto large = [&](std::size_t i) {
    return full({2}, 40000, peers[i].device(), DType::kF16);
  };
  const auto wholes = on_all(
      peers, [&](std::size_t i) { return all_reduce(peers[i], large(i), Reduction::kMean); });
  const auto parts = on_all(
      peers, [&](std::size_t i) { return reduce_scatter(peers[i], large(i), Reduction::kMean); });
  for (const Tensor& mean : {wholes[0], parts[1]}) {
    EXPECT_EQ(mean.dtype(), DType::kF16);
    EXPECT_EQ(mean[0].item<float>(), 40000);
  }
}

TEST_P(Collective, ACallRunsWhenItsLastPeerHasMadeItAndHoldsUpNoOtherOp) {
  const Peers peers = register_peers(devices_in(GetParam(), 2));
  const Pending early = all_reduce(peers[0], ones({4}, peers[0].device()));  // Freed at once.
  const Pending fence = barrier(peers[0]);
  EXPECT_EQ(sum(ones({3}, peers[0].device())).item<int>(), 3);
  peers[0].device().synchronize();
  EXPECT_FALSE(early.ready());
  expect_error(ErrorKind::kDeadline, "deadline", [&] {
    const Deadline limit(std::chrono::milliseconds(30));
    early.wait();
  });
  EXPECT_EQ(values_of(all_reduce(peers[1], full({4}, 2.0, peers[1].device())).wait()),
            Floats(4, 3));
  EXPECT_EQ(values_of(early.wait()), Floats(4, 3));
  EXPECT_FALSE(fence.ready());
  barrier(peers[1]).wait();
  EXPECT_FALSE(fence.wait().defined());
}

TEST_P(Collective, ThreadsRegisterSparseIdsInTwoGroupsAndCallInEitherOrder) {
  const Devices devices = devices_in(GetParam(), 4);
  const std::vector<CollectiveConfig> configs = configs_for(devices);
  const std::vector<PeerId> ids = {PeerId{4000000000}, PeerId{7}, PeerId{0}, PeerId{90}};
  on_threads(4, [&](std::size_t i) {
    const Peer one = register_peer(ids[i], devices[i], configs[i], {.name = "one"});
    const Peer two = register_peer(PeerId(i), devices[i], configs[i], {.name = "two"});
    EXPECT_EQ(one.group(), (std::vector{ids[2], ids[1], ids[3], ids[0]}));
    for (int round = 0; round < 20; ++round) {
      const Tensor own = full({1}, i + round, devices[i], DType::kI64);
      const Pending first = all_gather(i % 2 == 0 ? one : two, own);
      const Pending second = all_gather(i % 2 == 0 ? two : one, own);
      EXPECT_EQ(values_of((i % 2 == 0 ? first : second).wait() - round), (Floats{2, 1, 3, 0}));
      EXPECT_EQ(values_of((i % 2 == 0 ? second : first).wait() - round), (Floats{0, 1, 2, 3}));
    }
    finish(one);
  });
}

TEST(ThreeServers, AMeanDividesOnceByAllThePeers) {
  const Devices six = devices_in("ThreeServers", 6);
  const Peers peers = register_peers({six[0], six[3], six[5], six[2]});
  const Floats values = {1, 2, 3, 10};
  for (const Tensor& mean : on_all(peers, [&](std::size_t i) {
         return all_reduce(peers[i], full({}, values[i], peers[i].device()), Reduction::kMean);
       })) {
    EXPECT_EQ(mean.item<float>(), 4);
  }
}

TEST(ThreeServers, NoClientMovesAHundredthOfTheTensor) {
  constexpr std::int64_t kLength = 6 << 20;
  const Devices devices = devices_in("ThreeServers", 6);
  std::vector<DeviceStats> before(3);
  for (std::size_t i = 0; i < 3; ++i) before[i] = devices[i].stats();
  const Peers peers = register_peers(devices);
  const auto own = [&](std::size_t i) { return full({kLength}, i + 1, devices[i], DType::kI32); };
  const auto expect_each = [](const std::vector<Tensor>& results, std::int64_t average) {
    for (const Tensor& result : results) {
      if (!result.defined()) continue;
      EXPECT_EQ(2 * sum(result).item<std::int64_t>(), average * result.numel());
    }
  };
  expect_each(on_all(peers, [&](std::size_t i) { return all_reduce(peers[i], own(i)); }), 42);
  expect_each(
      on_all(peers,
             [&](std::size_t i) { return reduce(peers[i], own(i), Reduction::kMax, PeerId{2}); }),
      12);
  expect_each(on_all(peers,
                     [&](std::size_t i) {
                       return i == 4 ? broadcast(peers[i], own(i))
                                     : broadcast(peers[i], devices[i]);
                     }),
              10);
  expect_each(
      on_all(peers,
             [&](std::size_t i) { return all_gather(peers[i], own(i)[Slice(0, kLength / 6)]); }),
      7);
  expect_each(on_all(peers, [&](std::size_t i) { return reduce_scatter(peers[i], own(i)); }), 42);
  expect_each(on_all(peers, [&](std::size_t i) { return all_to_all(peers[i], own(i)); }), 7);
  const Pending sent = send(peers[1], own(1), PeerId{2});
  expect_each({recv(peers[2], PeerId{1}).wait(), own(1).to_device(devices[0])}, 4);
  for (std::size_t i = 0; i < 3; ++i) {
    const DeviceStats after = devices[i].stats();
    EXPECT_LT(
        after.bytes_sent - before[i].bytes_sent + after.bytes_received - before[i].bytes_received,
        4 * kLength / 100);
  }
}

TEST(MoveBetweenSessions, ArrivesThoughItsSourceSessionEndsAtOnce) {
  const Tensor moved =
      ones({16 << 20}, Device::remote(shared_server().link(), {.own_session = true}), DType::kI32)
          .to_device(device_named("Remote"));
  EXPECT_EQ(sum(moved).item<int>(), 16 << 20);
}

TEST(DroppedPeer, StillDeliversWhatItSentThoughItsSessionEndsAtOnce) {
  const Device receiver = device_named("Remote");
  std::optional<Pending> received;
  {
    const Peers peers =
        register_peers({Device::remote(shared_server().link(), {.own_session = true}), receiver});
    received = recv(peers[1], PeerId{0});
    (void)send(peers[0], ones({1 << 20}, peers[0].device()), PeerId{1});
  }
  EXPECT_EQ(sum(received->wait()).item<int>(), 1 << 20);
}

TEST(ThreeServers, ATransposedTensorAndItsGradientMoveBetweenServersWithNoWait) {
  const Devices devices = devices_in("ThreeServers", 2);
  const Tensor leaf = Tensor::from(Floats{1, 2, 3, 4, 5, 6}, {2, 3}, devices[0]).require_grad();
  EXPECT_EQ(values_of(leaf.transpose().to_device(devices[1])), (Floats{1, 4, 2, 5, 3, 6}));
  const std::uint64_t waits = devices[0].stats().round_trips + devices[1].stats().round_trips;
  const Tensor moved = leaf.transpose().to_device(devices[1]);
  const Tensor gradient = sum(moved * moved).backward()[leaf];
  EXPECT_EQ(devices[0].stats().round_trips + devices[1].stats().round_trips, waits);
  EXPECT_EQ(values_of(gradient), (Floats{2, 4, 6, 8, 10, 12}));
}

}  // namespace
}  // namespace teletensor::testing
