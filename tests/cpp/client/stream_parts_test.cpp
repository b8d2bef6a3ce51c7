// The parts of a Stream, each without a server. Expected bytes follow from the schema.

#include "client/connection/completion.h"
#include "client/connection/encoder.h"
#include "client/connection/send_window.h"
#include "schema/teletensor.capnp.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

using namespace client;
using namespace std::string_literals;

TEST(Encoder, WritesIdsAsDifferencesAndReusesTheLowest) {
  Encoder encoder;
  EXPECT_EQ(encoder.take(), "\x09");
  for (int i = 0; i < 3; ++i)
    encoder.put(instruction::Allocate{{encoder.new_id()}, DeviceId{1}, 128});
  EXPECT_EQ(encoder.take(), "\0\2\1\x80\1\0\2\1\x80\1\0\2\1\x80\1"s);
  encoder.free(StorageId{3});
  encoder.free(StorageId{1});
  EXPECT_EQ(encoder.take(), "\1\6\1\3");
  EXPECT_EQ(encoder.new_id(), StorageId{1});
  EXPECT_EQ(encoder.position(), 20U);
}

TEST(Encoder, LeavesOutWhatTheServerIsTooOldFor) {
  const std::array<std::string, 3> by_version = {"\x09", "\x09\x0a", "\x09\x0a\x0d\7"};
  for (std::size_t version = 1; version <= by_version.size(); ++version) {
    Encoder encoder;
    encoder.set_protocol(version);
    encoder.put(instruction::Trim());
    encoder.put(instruction::Recover{7});
    EXPECT_EQ(encoder.take(), by_version.at(version - 1));
  }
}

TEST(Encoder, DefinesASignatureAgainOnlyAfterTheTableWasFull) {
  Encoder encoder;
  std::vector<EncodedSignature> signatures(kMaxSignatures + 1, {"s"});
  for (std::size_t i = 0; i < kMaxSignatures; ++i) ASSERT_TRUE(encoder.define(signatures[i]));
  EXPECT_FALSE(encoder.define(signatures.front()));
  encoder.take();
  EXPECT_TRUE(encoder.define(signatures.back()));
  EXPECT_TRUE(encoder.define(signatures.front()));
  EXPECT_EQ(encoder.take(), "\6\5\1s\5\1s");
  EXPECT_EQ(signatures.front().number, 1U);
}

// Each of its batches costs a quarter of the credit.
SendWindow window_of(int batches) {
  SendWindow window;
  const std::string code((wire::CREDIT_BYTES / 4) - wire::BATCH_OVERHEAD_BYTES, 'x');
  for (int i = 0; i < batches; ++i) window.push(std::make_unique<Batch>(Batch{.code = code}));
  return window;
}

TEST(SendWindow, LetsOnlyTheCreditGoAndEachReceiptGivesSomeBack) {
  EXPECT_TRUE(window_of(3).has_room());
  SendWindow window = window_of(6);
  EXPECT_FALSE(window.has_room());
  EXPECT_EQ(window.take().size(), 4U);
  EXPECT_TRUE(window.take().empty());
  expect_error(ErrorKind::kProtocol, "out of order", [&] { window.answered_by(2); });
  EXPECT_EQ(window.pop()->number, 1U);
  EXPECT_EQ(window.take().at(0)->number, 5U);
  EXPECT_TRUE(window.has_untaken());
}

TEST(SendWindow, SendsAgainWhatWasNotAcknowledged) {
  SendWindow window = window_of(3);
  window.take();
  window.pop();
  window.rewind();
  expect_error(ErrorKind::kProtocol, "out of order", [&] { window.answered_by(2); });
  EXPECT_EQ(window.take().at(0)->number, 2U);
  EXPECT_EQ(window.find(1), nullptr);
  EXPECT_EQ(window.find(3)->number, 3U);
  window.drop_all();
  EXPECT_EQ(window.find(3), nullptr);
  EXPECT_EQ(window.last_acknowledged(), 1U);
}

// A read of six bytes, in three batches.
struct ThreeReads : ::testing::Test {
  ThreeReads() {
    for (int i = 0; i < 3; ++i) completion.expect_receipt();
    completion.on_done = [this](Completion&) { ++calls; };
  }
  void deliver(std::size_t batch, Receipt receipt) {
    completion.deliver(std::move(receipt), std::span(bytes).subspan(2 * batch, 2));
  }

  std::string bytes = "......";
  Completion completion{0};
  int calls = 0;
};

TEST_F(ThreeReads, EndOnceAndWriteNothingAfterAFailure) {
  expect_error(ErrorKind::kProtocol, "wrong number", [&] { deliver(0, {.data = "abc"}); });
  deliver(0, {.data = "ab"});
  deliver(1, {.failure = Failure{Error(ErrorKind::kIndex, "bad"), 7}});
  EXPECT_FALSE(completion.is_done());
  deliver(2, {.data = "ef"});
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(bytes, "ab....");
  EXPECT_TRUE(completion.failure && completion.failure->cause == 7);
}

TEST_F(ThreeReads, CanBeTakenBackOnlyWhileTheOldBytesAreKept) {
  completion.keep_overwritten();
  deliver(0, {.data = "ab"});
  EXPECT_TRUE(completion.take_back());
  deliver(1, {.data = "cd"});
  EXPECT_EQ(bytes, "......");
  EXPECT_EQ(completion.drop_overwritten().size(), 1U);
  EXPECT_FALSE(completion.take_back());
}

}  // namespace
}  // namespace teletensor::testing
