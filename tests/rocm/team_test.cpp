// The device code of a team, with a thread of the host for each lane of a block.

#include "shared/backends/gpu/kernels/team.cuh"

#include <gtest/gtest.h>

#include <thread>

namespace teletensor::gpu {
namespace {

// Around the sizes of both wavefronts and of a block.
constexpr std::array<Index, 10> kCounts = {1, 31, 32, 33, 63, 64, 65, 256, 257, 700};

// Each team of a block is given its number.
template <class Body>
void run_block(int team_size, const Body& body) {
  std::vector<std::jthread> lanes;
  lanes.reserve(kBlock);
  for (unsigned lane = 0; lane < kBlock; ++lane) {
    lanes.emplace_back([&, lane] {
      threadIdx.x = lane;
      body(Team(team_size), Grid(kBlock, team_size).first(0, lane));
    });
  }
}

class RocmTeam : public ::testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(, RocmTeam, ::testing::Values(1, SIMULATED_LANES, kBlock));

// Teams have different counts, so they also leave their loops at different times.
Index count_for(std::size_t round, Index item) {
  return kCounts.at((round + item) % kCounts.size());
}

TEST_P(RocmTeam, EveryLaneGetsItsOwnTeamsSum) {
  run_block(GetParam(), [](const Team& team, Index item) {
    for (std::size_t round = 0; round < kCounts.size(); ++round) {
      const Index count = count_for(round, item);
      const auto load = [&](Index i) { return i + 1 + item; };
      EXPECT_EQ(team.reduce<Index>(count, load, std::plus()),
                (count * (count + 1) / 2) + (count * item));
    }
  });
}

TEST_P(RocmTeam, AScanStoresEachRunningSumOnce) {
  std::atomic<Index> missing = 0;
  run_block(GetParam(), [&](const Team& team, Index item) {
    for (std::size_t round = 0; round < kCounts.size(); ++round) {
      const Index count = count_for(round, item);
      if (team.leads()) missing += count;
      team.scan<Index>(
          count, [&](Index i) { return i + 1 + item; }, std::plus(),
          [&](Index i, Index total) {
            EXPECT_EQ(total, ((i + 1) * (i + 2) / 2) + ((i + 1) * item));
            --missing;
          });
    }
  });
  EXPECT_EQ(missing, 0);
}

TEST(RocmTeamDeathTest, AWavefrontOfTheOtherWidthIsAFaultAndNotAWrongSum) {
  EXPECT_DEATH(Team(SIMULATED_LANES == 64 ? 32 : 64), "");
}

}  // namespace
}  // namespace teletensor::gpu
