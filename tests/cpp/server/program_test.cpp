#include "server/worker/program.h"

#include <gtest/gtest.h>

#include "shared/ops/call_writer.h"
#include "shared/tensor/shape.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

using Numbers = std::vector<std::uint64_t>;
using server::Program;

constexpr std::uint64_t kExp = instruction::kFirstSignature;

// The head is all that comes before the code, which first defines `exp` of one tensor.
std::string encode(const Numbers& head, const Numbers& steps) {
  const Layout layout = contiguous_layout(DType::kF32, {2});
  CallWriter call("core::exp", DeviceId{}, DType::kF32, false, 1);
  call.tensor(layout.view(), {}, {}, 0);
  ByteWriter code;
  code.put_uint(instruction::Define::kFormat.opcode);
  code.put_bytes(call.signature({layout}));
  for (const std::uint64_t number : steps) code.put_uint(number);
  ByteWriter out;
  for (const std::uint64_t number : head) out.put_uint(number);
  out.put_bytes(code.view());
  return std::string(out.view());
}

// Four slots, of which the first is an input and the last an output.
const Numbers kHead = {4, 0, 1, 1, 1, 4, 0, 0};  // NOLINT(bugprone-throwing-static-initialization)

TEST(Program, EachLocalSlotIsFreedAfterItsLastUse) {
  // A tensor's operand is twice its slot.
  const Program program(encode(kHead, {kExp, 2, 2, kExp, 4, 3, kExp, 4, 4}), 1);
  ASSERT_EQ(program.steps.size(), 3U);
  EXPECT_EQ(program.steps[0].frees, std::vector<StorageId>());
  EXPECT_EQ(program.steps[1].frees, std::vector{StorageId{3}});
  EXPECT_EQ(program.steps[2].frees, std::vector{StorageId{2}});
}

TEST(Program, OneThatBreaksARuleIsRefused) {
  const auto refused = [](const Numbers& head, const Numbers& steps, std::string_view part) {
    expect_error(ErrorKind::kProtocol, part, [&] { Program(encode(head, steps), 1); });
  };
  refused(kHead, {kExp, 4, 4}, "before it is made");
  refused(kHead, {kExp, 2, 4, kExp, 2, 4}, "has already");
  refused(kHead, {kExp, 2, 1}, "has already");
  refused(kHead, {kExp, 2, 0}, "has already");
  refused(kHead, {kExp, 2, 5}, "a slot that it lacks");
  refused(kHead, {kExp, 2, 2}, "one of its outputs");
  refused(kHead, {instruction::Free::kFormat.opcode, 1}, "only a batch may have");
  refused(kHead, {instruction::Replay::kFormat.opcode, 0, 1, 0}, "only a batch may have");
  refused({4, 0, 1, 1, 1, 1, 0, 0}, {}, "a slot twice");
  refused({4, 2, 1, 7, 2, 7, 0, 0, 0, 0}, {}, "a storage twice");
  refused({4, 0, 0, 0, 0, 1, 0, 0}, {}, "generator 0 is out of range");
  refused({1 << 20, 0, 0, 0, 0, 0}, {}, "slots 1048576 is out of range");
}

}  // namespace
}  // namespace teletensor::testing
