// Left to itself, WebGPU's library would end the process at each of these faults.

#include "shared/backends/wgpu/runtime/queue.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::wgpu {
namespace {

using testing::expect_error;

class WgpuRuntime : public ::testing::Test {
 protected:
  std::string round_trip(std::string text) {
    const Pool::Lease block = staging.create(text.size());
    queue.write(*block, 0, text);
    queue.wait_for(queue.flush());
    std::ranges::fill(text, 0);
    queue.read(*block, 0, text);
    return text;
  }

  LogicalDevice device{0};
  Queue queue{device};
  Pool staging{device, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst};
};

TEST_F(WgpuRuntime, AShaderThatIsRefusedCostsOnlyItsOp) {
  Pipelines pipelines(device);
  expect_error(ErrorKind::kRuntime, "could not compile a shader",
               [&] { pipelines.find("key", "w", [] { return "fn main("; }); });
  EXPECT_EQ(round_trip("abcd"), "abcd");
}

TEST_F(WgpuRuntime, ABatchThatIsRefusedLosesTheDevice) {
  const Pool::Lease first = staging.create(4);
  const Pool::Lease second = staging.create(4);
  expect_error(ErrorKind::kSessionEnded, "wgpu:0 is lost", [&] {
    queue.copy(*first, 0, *second, 0, 4);  // Such a block can't be a copy's source.
    queue.flush();
  });
  expect_error(ErrorKind::kSessionEnded, "wgpu:0 is lost", [&] { round_trip("abcd"); });
}

}  // namespace
}  // namespace teletensor::wgpu
