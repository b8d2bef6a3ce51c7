// Expected values and bytes come from arithmetic, and not from the schedules.

#include "tests/cpp/collective/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "shared/base/error.h"

namespace teletensor::testing {
namespace {

using namespace collective;
using enum Operation;
using Calls = std::vector<std::shared_ptr<Simulation::Call>>;
using Kind = Strategy::Kind;

class Simulated : public ::testing::Test {
 protected:
  static std::uint64_t first_seed() {
    const char* const given = std::getenv("TELETENSOR_TEST_SEED");
    return given != nullptr ? parse_number(given).value_or(0) : 0;
  }

  std::uint64_t draw(std::uint64_t bound) { return random_() % bound; }

  SimulationOptions on_nodes(std::vector<Rank> node_of) {
    return {std::move(node_of), random_(), draw(2) == 0};
  }
  SimulationOptions one_node(Rank peers) { return on_nodes(std::vector<Rank>(peers)); }
  SimulationOptions node_each(Rank peers) {
    std::vector<Rank> node_of(peers);
    std::iota(node_of.begin(), node_of.end(), 0);
    return on_nodes(node_of);
  }
  // Nodes of unequal sizes, whose ranks are interleaved.
  SimulationOptions any_nodes(Rank peers) {
    const Rank most = 1 + draw(peers);
    std::vector<Rank> node_of(peers);
    for (Rank& node : node_of) node = draw(most);
    return on_nodes(node_of);
  }

  std::size_t awkward_length(Rank peers) {
    const std::array<std::size_t, 7> lengths = {0, 1, peers - 1U, peers, peers + 1U, 997, 16411};
    return lengths[draw(lengths.size())];
  }

 private:
  ::testing::ScopedTrace trace_{__FILE__, __LINE__, concat("TELETENSOR_TEST_SEED=", first_seed())};
  std::mt19937_64 random_{first_seed()};
};

Values values_of(Rank rank, std::size_t length, Rank part = 0) {
  Values values(length);
  for (std::size_t i = 0; i < length; ++i)
    values[i] =
        std::int32_t(((rank + 1) * 7919 + (i + 1) * (rank + 31) + part * 104729) % 20011) - 10000;
  return values;
}

Values sum_of(Rank peers, std::size_t length, Rank part = 0) {
  Values sum(length);
  for (Rank rank = 0; rank < peers; ++rank)
    std::ranges::transform(sum, values_of(rank, length, part), sum.begin(), std::plus());
  return sum;
}

std::vector<Strategy> strategies_of(Operation operation) {
  std::vector<Strategy> all = {Strategy::centralized(), Strategy::automatic()};
  for (std::uint32_t arity = 1; arity <= 5; ++arity) all.push_back(Strategy::tree(arity));
  if (operation == kAllReduce) all.push_back(Strategy::ring());
  return all;
}

std::string failure_of(const Simulation::Call& call) {
  if (!call.completion) return "it never ended";
  return call.completion->failure ? call.completion->failure->what() : "";
}

void expect_outputs(const Simulation::Call& call, const std::vector<Values>& expected) {
  ASSERT_EQ(failure_of(call), "");
  ASSERT_TRUE(call.outputs() == expected);
}

// An all-reduce, a reduce or a broadcast, from every peer.
struct TensorCall {
  Operation operation = kAllReduce;
  Strategy local;
  Strategy global;
  std::size_t length = 0;
  Rank root = kNoRank;

  Calls start(Simulation& group) const {
    Calls calls;
    for (Rank rank = 0; rank < group.size(); ++rank) {
      const bool gives = operation != kBroadcast || rank == root;
      const bool takes = operation == kAllReduce || (operation == kReduce) == (rank == root);
      const bool either = group.random()() % 2 == 0;
      Declaration call{.operation = operation,
                       .local = local,
                       .global = global,
                       .root = operation == kReduce ? root : kNoRank,
                       .dtype = DType::kI32};
      call.discovers_outputs = !gives && either;
      if (takes && !call.discovers_outputs) call.outputs = {std::int64_t(length)};
      calls.push_back(group.call(rank, call, std::vector(gives ? 1 : 0, values_of(rank, length)),
                                 gives && either));
    }
    return calls;
  }

  void check(const Calls& calls) const {
    const Values expected =
        operation == kBroadcast ? values_of(root, length) : sum_of(calls.size(), length);
    for (Rank rank = 0; rank < calls.size(); ++rank) {
      const bool takes = operation == kAllReduce || (operation == kReduce) == (rank == root);
      ASSERT_NO_FATAL_FAILURE(expect_outputs(*calls[rank], std::vector(takes ? 1 : 0, expected)))
          << "at rank " << rank;
    }
  }

  void run(Simulation& group) const {
    const Calls calls = start(group);
    group.run();
    check(calls);
  }

  // Where all the peers are at one level, which has that strategy.
  std::uint64_t bytes_from(Rank rank, Rank peers, Strategy strategy) const {
    if (peers == 1) return 0;
    if (strategy.kind == Kind::kRing) {
      // Everything twice, less the share that it finishes and the one that reaches it last.
      const auto share = [&](Rank owner) {
        return (length / peers) + (owner < length % peers ? 1 : 0);
      };
      return 4 * ((2 * length) - share(rank) - share((rank + 1) % peers));
    }
    const std::int64_t arity = strategy.kind == Kind::kTree ? strategy.arity : peers;
    const std::int64_t place = operation == kAllReduce ? rank : (rank + peers - root) % peers;
    const std::int64_t children = std::clamp<std::int64_t>(peers - 1 - (place * arity), 0, arity);
    return 4 * length *
           ((operation != kBroadcast && place != 0 ? 1 : 0) +
            (operation != kReduce ? children : 0));
  }

  // However it is routed, the tensor goes up once from each but the root, and down once to each.
  std::uint64_t bytes_among(std::size_t peers) const {
    return 4 * length * (peers - 1) * (operation == kAllReduce ? 2 : 1);
  }

  void run_and_count(Simulation& group, Strategy strategy) const {
    ASSERT_NO_FATAL_FAILURE(run(group));
    ASSERT_EQ(std::reduce(group.sent_bytes.begin(), group.sent_bytes.end()),
              bytes_among(group.size()));
    for (Rank rank = 0; strategy.kind != Kind::kAuto && rank < group.size(); ++rank)
      ASSERT_EQ(group.sent_bytes[rank], bytes_from(rank, group.size(), strategy))
          << "rank " << rank;
  }
};

std::size_t count_nodes(const SimulationOptions& options) {
  return std::set(options.node_of.begin(), options.node_of.end()).size();
}

TEST_F(Simulated, EveryStrategyIsRightAndSendsItsBytesForOneToSixtyFourPeers) {
  for (Rank peers = 1; peers <= 64; ++peers) {
    const bool apart = draw(2) == 0;
    Simulation group(apart ? node_each(peers) : one_node(peers));
    for (const Operation operation : {kAllReduce, kReduce, kBroadcast}) {
      for (const Strategy strategy : strategies_of(operation)) {
        // The other level's strategy must make no difference.
        const Strategy other = Strategy::tree(7);
        const TensorCall call{operation, apart && peers > 1 ? other : strategy,
                              apart ? strategy : other, awkward_length(peers),
                              operation == kAllReduce ? kNoRank : Rank(draw(peers))};
        ASSERT_NO_FATAL_FAILURE(call.run_and_count(group, strategy))
            << operation << ", " << strategy << ", " << peers << " peers, " << call.length
            << " long";
      }
    }
  }
}

TEST_F(Simulated, ARingOfFourHandlesFiveElementsOneAndNone) {
  Simulation group(one_node(4));
  for (const std::size_t length : {5, 1, 0})
    TensorCall{kAllReduce, Strategy::ring(), {}, length}.run_and_count(group, Strategy::ring());
}

TEST_F(Simulated, RingAndTreeAtAThousandAndTwentyFourPeers) {
  Simulation group(node_each(1024));
  for (const Strategy strategy : {Strategy::ring(), Strategy::tree(2)})
    TensorCall{kAllReduce, {}, strategy, 1031}.run_and_count(group, strategy);
}

TEST_F(Simulated, TensorsLongerThanTheWindowArePipelined) {
  constexpr std::size_t kLength = (std::size_t{9} << 20) + 3;
  Simulation flat(node_each(3));
  TensorCall{kAllReduce, {}, Strategy::ring(), kLength}.run_and_count(flat, Strategy::ring());
  TensorCall{kReduce, {}, Strategy::centralized(), kLength, 1}.run_and_count(
      flat, Strategy::centralized());
  Simulation levels(on_nodes({0, 1, 1, 0}));
  TensorCall{kAllReduce, Strategy::tree(2), Strategy::ring(), kLength}.run(levels);
  TensorCall{kBroadcast, {}, {}, kLength, 2}.run(levels);
}

TEST_F(Simulated, UnequalNodesSendTheTensorAcrossOnlyOncePerNode) {
  for (Rank peers = 2; peers <= 64; ++peers) {
    const SimulationOptions options = any_nodes(peers);
    Simulation group(options);
    for (int i = 0; i < 6; ++i) {
      const auto operation = Operation(i % 3);
      const std::vector<Strategy> strategies = strategies_of(operation);
      const TensorCall call{operation, strategies[draw(strategies.size())],
                            strategies[draw(strategies.size())], awkward_length(peers),
                            operation == kAllReduce ? kNoRank : Rank(draw(peers))};
      SCOPED_TRACE(concat(operation, ", ", call.local, " in ", call.global, ", ", peers, " peers"));
      ASSERT_NO_FATAL_FAILURE(call.run(group));
      EXPECT_EQ(group.crossing_bytes, call.bytes_among(count_nodes(options)));
    }
  }
}

TEST_F(Simulated, ABackendsOwnCollectivesTakeOverWithinEachNode) {
  for (Rank peers = 2; peers <= 12; ++peers) {
    SimulationOptions options = any_nodes(peers);
    options.node_of[1] = options.node_of[0];
    options.node_collectives = true;
    Simulation group(options);
    for (int i = 0; i < 9; ++i) {
      const auto operation = Operation(i % 3);
      const TensorCall call{operation,
                            {},
                            {},
                            i < 3 ? 70001 : awkward_length(peers),
                            operation == kAllReduce ? kNoRank : Rank(draw(peers))};
      const std::size_t before = group.backend().node_calls;
      ASSERT_NO_FATAL_FAILURE(call.run(group)) << operation << ", " << peers << " peers";
      EXPECT_GT(group.backend().node_calls, before);
      EXPECT_EQ(std::reduce(group.sent_bytes.begin(), group.sent_bytes.end()),
                group.crossing_bytes);
      EXPECT_EQ(group.crossing_bytes, call.bytes_among(count_nodes(options)));
    }
  }
}

TEST_F(Simulated, TheSchedulesTakeOverWhereABackendsCollectivesFailToStart) {
  for (Rank peers = 2; peers <= 12; ++peers) {
    SimulationOptions options = any_nodes(peers);
    options.node_of[1] = options.node_of[0];
    options.node_collectives = true;
    options.cannot_join = Rank(draw(2));
    Simulation group(options);
    for (int i = 0; i < 6; ++i) {
      const auto operation = Operation(i % 3);
      const Rank root = operation == kAllReduce ? kNoRank : Rank(draw(peers));
      const TensorCall call{operation, {}, {}, awkward_length(peers), root};
      ASSERT_NO_FATAL_FAILURE(call.run(group)) << operation << ", " << peers << " peers";
    }
  }
}

TEST_F(Simulated, AGroupWhoseTurnsDoNotComeSoonStopsWaitingForThem) {
  Simulation group({.node_of = {0, 0, 0}, .node_collectives = true, .turns_come = false});
  std::vector<std::chrono::milliseconds> waits;
  for (int i = 0; i < 4; ++i) {
    ASSERT_NO_FATAL_FAILURE((TensorCall{kAllReduce, {}, {}, 100, kNoRank}.run(group)));
    waits.push_back(group.idle);
  }
  EXPECT_EQ(group.backend().node_calls, 0);
  EXPECT_EQ(waits.front(), Simulation::kTimeout / 2);
  EXPECT_LT(waits.back(), waits.front() / 4);
}

TEST_F(Simulated, PartsOfUnequalLengthsReachTheirPeers) {
  for (Rank round = 0; round < 64 + 24; ++round) {
    const Rank peers = 1 + (round < 64 ? round : round % 12);
    SimulationOptions options = any_nodes(peers);
    options.node_collectives = round >= 64;
    Simulation group(options);
    Shape lengths(peers);
    for (std::int64_t& length : lengths)
      length = peers < 5 && draw(2) == 0 ? 1500007 : draw(3) * draw(40);
    const std::uint64_t total_bytes = 4 * std::reduce(lengths.begin(), lengths.end());
    const Rank root = draw(peers);
    const auto between = [&](Rank from, Rank to) {
      return std::size_t(lengths[(from + 2 * to) % peers]);
    };
    for (const Operation operation : {kAllGather, kReduceScatter, kGather, kScatter, kAllToAll}) {
      SCOPED_TRACE(concat(operation, ", ", peers, " peers"));
      Calls calls;
      std::vector<std::vector<Values>> expected(peers);
      std::vector<std::uint64_t> direct_bytes(peers);
      for (Rank self = 0; self < peers; ++self) {
        std::vector<Values> inputs;
        if (operation == kAllGather || operation == kGather)
          inputs = {values_of(self, lengths[self])};
        if (operation == kReduceScatter) expected[self] = {sum_of(peers, lengths[self], self)};
        if (operation == kScatter) expected[self] = {values_of(root, lengths[self], self)};
        if (operation == kGather && self != root) direct_bytes[self] = 4 * lengths[self];
        for (Rank other = 0; other < peers; ++other) {
          if (operation == kAllGather || (operation == kGather && self == root))
            expected[self].push_back(values_of(other, lengths[other]));
          if (operation == kReduceScatter || (operation == kScatter && self == root))
            inputs.push_back(values_of(self, lengths[other], other));
          if (operation == kAllToAll) {
            inputs.push_back(values_of(self, between(self, other), other));
            expected[self].push_back(values_of(other, between(other, self), self));
          }
          if (other != self && inputs.size() > other && operation >= kScatter)
            direct_bytes[self] += 4 * inputs[other].size();
        }
        Declaration call{.operation = operation,
                         .root = operation == kGather || operation == kScatter ? root : kNoRank,
                         .dtype = DType::kI32};
        for (const Values& part : expected[self]) call.outputs.push_back(std::ssize(part));
        if (operation == kAllToAll && draw(2) == 0) {
          call.discovers_outputs = true;
          call.outputs.clear();
          Values joined;
          for (const Values& part : expected[self])
            joined.insert(joined.end(), part.begin(), part.end());
          expected[self] = {joined};
        }
        calls.push_back(group.call(self, call, inputs));
      }
      group.run();
      for (Rank self = 0; self < peers; ++self)
        ASSERT_NO_FATAL_FAILURE(expect_outputs(*calls[self], expected[self]));
      if (options.node_collectives) {
        EXPECT_EQ(std::reduce(group.sent_bytes.begin(), group.sent_bytes.end()),
                  group.crossing_bytes);
      } else if (operation >= kGather) {
        EXPECT_EQ(group.sent_bytes, direct_bytes);
      } else {
        EXPECT_EQ(std::reduce(group.sent_bytes.begin(), group.sent_bytes.end()),
                  (peers - 1) * total_bytes);
        EXPECT_EQ(group.crossing_bytes, (count_nodes(options) - 1) * total_bytes);
      }
    }
  }
}

TEST_F(Simulated, FloatsHaveTheSameBitsAtEveryPeerAndAMeanDividesOnce) {
  for (Rank peers = 1; peers <= 20; ++peers) {
    Simulation group(any_nodes(peers));
    for (const Strategy strategy : strategies_of(kAllReduce)) {
      constexpr std::size_t kLength = 50;
      std::vector<double> mean(kLength);
      Calls calls;
      for (Rank rank = 0; rank < peers; ++rank) {
        Values bits = values_of(rank, kLength);
        for (std::size_t i = 0; i < kLength; ++i) {
          const float value = float(bits[i]) / 777;
          mean[i] += double(value) / peers;
          bits[i] = std::bit_cast<std::int32_t>(value);
        }
        calls.push_back(group.call(rank,
                                   {.operation = kAllReduce,
                                    .reduction = Reduction::kMean,
                                    .local = strategy,
                                    .global = strategy,
                                    .dtype = DType::kF32,
                                    .outputs = {kLength}},
                                   {bits}));
      }
      group.run();
      const std::vector<Values> first = calls.front()->outputs();
      for (const auto& call : calls) ASSERT_NO_FATAL_FAILURE(expect_outputs(*call, first));
      for (std::size_t i = 0; i < kLength; ++i)
        ASSERT_NEAR(std::bit_cast<float>(first[0][i]), mean[i], 1e-5);
    }
  }
}

TEST_F(Simulated, QueuedCallsAndSendsOverlapAndAMismatchAmongThemFailsAlone) {
  for (int round = 0; round < 40; ++round) {
    const Rank peers = 2 + draw(7);
    Simulation group(any_nodes(peers));
    const TensorCall small{kAllReduce, {}, {}, 9};
    const TensorCall large{kAllReduce, Strategy::ring(), Strategy::ring(), 70001};
    const Calls before = small.start(group);
    Calls mismatched, received, sent;
    for (Rank rank = 0; rank < peers; ++rank) {
      const std::int64_t length = rank == 1 ? 4 : 3;
      mismatched.push_back(
          group.call(rank, {.operation = kAllReduce, .dtype = DType::kI32, .outputs = {length}},
                     {values_of(rank, length)}));
      // Each receives in the other order from that in which its neighbour sends.
      for (const std::uint32_t tag : {1, 2})
        received.push_back(group.call(rank,
                                      {.operation = kReceive,
                                       .root = (rank + peers - 1) % peers,
                                       .tag = tag,
                                       .discovers_outputs = true},
                                      {}));
      for (const std::uint32_t tag : {2, 1})
        sent.push_back(group.call(
            rank,
            {.operation = kSend, .root = (rank + 1) % peers, .tag = tag, .dtype = DType::kI32},
            {values_of(rank, 9000 * tag)}));
    }
    const Calls after = large.start(group);
    const Calls last = small.start(group);
    group.run();
    small.check(before);
    large.check(after);
    small.check(last);
    for (const auto& call : sent) EXPECT_EQ(failure_of(*call), "");
    for (Rank rank = 0; rank < peers; ++rank) {
      EXPECT_EQ(failure_of(*mismatched[rank]),
                "all_reduce: the peers disagree on a length: peer 100 sends 3 elements, but peer "
                "101 expects 4");
      EXPECT_EQ(mismatched[rank]->outputs(), std::vector<Values>(1, Values(rank == 1 ? 4 : 3, -1)));
      for (const std::uint32_t tag : {1, 2})
        expect_outputs(*received[(2 * rank) + tag - 1],
                       {values_of((rank + peers - 1) % peers, 9000 * tag)});
    }
  }
}

TEST_F(Simulated, ALostPeerLeavesNobodyWaitingOrWrong) {
  int failures = 0;
  for (int round = 0; round < 400; ++round) {
    const Rank peers = 2 + draw(round % 10 == 0 ? 63 : 8);
    Simulation group(any_nodes(peers));
    const auto operation = Operation(draw(3));
    const std::vector<Strategy> strategies = strategies_of(operation);
    const TensorCall call{operation, strategies[draw(strategies.size())],
                          strategies[draw(strategies.size())], awkward_length(peers),
                          operation == kAllReduce ? kNoRank : Rank(draw(peers))};
    const Rank lost = draw(peers);
    const bool noticed = draw(2) == 0;
    const std::size_t lifetime = draw(4) == 0 ? 0 : draw(peers * (peers - 1));
    group.lose(lost, lifetime, noticed);
    const Calls first = call.start(group);
    group.run();
    const Calls late = call.start(group);
    group.run();
    const Values right =
        operation == kBroadcast ? values_of(call.root, call.length) : sum_of(peers, call.length);
    for (Rank rank = 0; rank < peers; ++rank) {
      if (rank == lost) continue;
      ASSERT_TRUE(first[rank]->completion && late[rank]->completion) << "round " << round;
      const std::string failure = failure_of(*first[rank]);
      failures += failure.empty() ? 0 : 1;
      for (const Values& output : failure.empty() ? first[rank]->outputs() : std::vector<Values>())
        ASSERT_TRUE(output == right) << "round " << round;
      ASSERT_NE(failure_of(*late[rank]), "") << "round " << round;
      // A silent death in mid-exchange is the link's heartbeat to name.
      if (noticed || lifetime == 0) {
        ASSERT_NE(failure_of(*late[rank])
                      .find(concat("peer ", 100 + lost, noticed ? " has died" : " did not join")),
                  std::string::npos)
            << failure_of(*late[rank]);
      }
    }
  }
  EXPECT_GT(failures, 400);
}

TEST_F(Simulated, APeerThatLeavesFinishesItsCallsAndFailsOnlyLaterOnes) {
  for (int round = 0; round < 50; ++round) {
    Simulation group(any_nodes(4));
    const TensorCall call{kBroadcast, Strategy::tree(1), Strategy::tree(1), 70001, 0};
    const Calls calls = call.start(group);
    bool left = false;
    group.leave(0, [&] { left = true; });
    const auto barrier = group.call(1, {}, {});
    const auto sent = group.call(2, {.operation = kSend, .root = 3, .dtype = DType::kI32}, {{7}});
    const auto received =
        group.call(3, {.operation = kReceive, .root = 2, .discovers_outputs = true}, {});
    group.run();
    call.check(calls);
    EXPECT_TRUE(left);
    EXPECT_EQ(failure_of(*barrier), "barrier: peer 100 has left the group; form a new one");
    expect_outputs(*sent, {});
    expect_outputs(*received, {{7}});
  }
}

// Whatever a peer sends, a member may only fail: it must not crash, or touch other memory.
TEST_F(Simulated, ArbitraryDeclarationsEndEveryCall) {
  int successes = 0;
  for (int round = 0; round < 20000; ++round) {
    const Rank peers = 1 + draw(3);
    Simulation group(any_nodes(peers));
    const auto operation = Operation(draw(9));
    const Rank root = draw(4) == 0 ? kNoRank : draw(peers + 1);
    Calls calls;
    for (Rank rank = 0; rank < peers; ++rank) {
      const auto count = [&] { return std::array<Rank, 3>{0, 1, peers}[draw(3)]; };
      const auto length = [&] { return draw(8) == 0 ? draw(3) : 2; };
      Declaration call{.operation = draw(20) == 0 ? Operation(draw(11)) : operation,
                       .root = root,
                       .dtype = DType::kI32,
                       .outputs = Shape(count()),
                       .discovers_outputs = draw(6) == 0};
      for (std::int64_t& output : call.outputs) output = length();
      std::vector<Values> inputs(count());
      for (Values& input : inputs) input.resize(length());
      calls.push_back(group.call(rank, call, inputs));
    }
    group.run();
    for (const auto& call : calls) {
      ASSERT_TRUE(call->completion) << "round " << round;
      ASSERT_EQ(failure_of(*call).find("mid-exchange"), std::string::npos) << failure_of(*call);
      ASSERT_EQ(failure_of(*call).find("protocol"), std::string::npos) << failure_of(*call);
      successes += failure_of(*call).empty() ? 1 : 0;
    }
  }
  EXPECT_GT(successes, 500);
}

}  // namespace
}  // namespace teletensor::testing
