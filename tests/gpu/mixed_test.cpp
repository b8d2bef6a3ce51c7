// Groups of NVIDIA, AMD, wgpu and CPU ranks. The other tests of collectives run on them too.

#include "tests/cpp/library/groups.h"
#include "tests/gpu/simulator_files.h"

namespace teletensor::testing {
namespace {

using namespace collective;

class FourKinds : public ::testing::Test {
 protected:
  void SetUp() override {
    TT_SKIP_WITHOUT_GPU("FourKinds");
    if (!gpus_are_simulated("rocm")) GTEST_SKIP() << "only the simulator shows its communicators";
  }
  void TearDown() override { reset(); }

  // Returns how many ranks have joined a communicator of NCCL's or RCCL's.
  static std::ptrdiff_t expect_right_sums(const Devices& devices) {
    constexpr std::int64_t kLength = 100'003;  // Several chunks.
    const std::ptrdiff_t before = count_files("rank-");
    const std::vector<Peer> peers = register_peers(devices);
    std::vector<Pending> sums;
    sums.reserve(peers.size());
    for (std::size_t rank = 0; rank < peers.size(); ++rank)
      sums.push_back(
          all_reduce(peers[rank], arange(kLength, devices[rank], DType::kF32) * (1 << rank)));
    Floats expected(kLength);
    for (std::int64_t i = 0; i < kLength; ++i) expected[i] = float(i * ((1 << peers.size()) - 1));
    for (std::size_t rank = 0; rank < peers.size(); ++rank) {
      const Tensor total = sums[rank].wait();
      EXPECT_EQ(total.device(), devices[rank]);
      EXPECT_EQ(values_of(total), expected) << "at " << devices[rank];
    }
    return count_files("rank-") - before;
  }
};

TEST_F(FourKinds, InOneProcessAddUpByTheSchedules) {
  EXPECT_EQ(expect_right_sums({Device::cuda(), Device::rocm()}), 0);
  EXPECT_EQ(expect_right_sums({Device::rocm(), Device::rocm(1), Device::cuda(), Device::cuda(1)}),
            0);
  EXPECT_EQ(expect_right_sums({Device::cuda(), Device::rocm(), Device::wgpu(), Device::cpu()}), 0);
}

TEST_F(FourKinds, OnServersEachVendorsGpusStillUseTheirOwnLibrary) {
  EXPECT_EQ(expect_right_sums(devices_in("FourKindsOfServer", 6)), 4);
}

}  // namespace
}  // namespace teletensor::testing
