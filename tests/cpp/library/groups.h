// Sets of devices for the tests of collectives.
#pragma once

#include "tests/cpp/library/devices.h"

namespace teletensor::testing {

using Devices = std::vector<Device>;

// The first `count` of a layout's devices, which may repeat if the layout has too few:
//
//   Cpu, LibTorch   in this process
//   OneSession      one server's
//   ManySessions    one server's, each in a session of its own
//   Cuda            the GPUs, in this process
//   CudaSessions    one server's GPUs, each in a session of its own
//   CudaServers     the GPUs, taken from two servers in turn
//   Rocm, RocmSessions, RocmServers   the same with AMD's
//   FourKinds       an NVIDIA GPU, an AMD one, an adapter and a CPU in turn, in this process
//   FourKindsOfServer   the same, each from a server of that kind
//   Wgpu            the adapters, in this process
//   WgpuSessions    one server's, each in a session of its own
//   ThreeServers    with 1, 2 and 3 devices; $TELETENSOR_TEST_LINKS may name the servers
Devices devices_in(const std::string& layout, std::size_t count);
const std::vector<std::string>& layouts();

// Calls the function with each index, each on a thread of its own.
void on_threads(std::size_t count, const std::function<void(std::size_t)>& function);

class InEachLayout : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { TT_SKIP_WITHOUT_GPU(GetParam()); }
  void TearDown() override { collective::reset(); }
};

#define TT_IN_EACH_LAYOUT(Suite)                                                 \
  class Suite : public InEachLayout {}; /* NOLINT(bugprone-macro-parentheses) */ \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(layouts()),              \
                           [](const auto& test) { return test.param; })

}  // namespace teletensor::testing
