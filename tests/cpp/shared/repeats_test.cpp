// What makes a repeated step cheap on the wire.

#include <zstd.h>

#include <random>

#include "client/connection/pacing.h"
#include "shared/net/compression.h"
#include "shared/ops/relative_ids.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

using namespace std::chrono_literals;

std::string noise(std::mt19937& random, std::size_t size) {
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = char(random());
  return bytes;
}

// One whole frame from the library itself, which states no length.
std::string frame_of(std::string_view bytes, int window_log) {
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                     ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_windowLog, window_log);
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  ZSTD_inBuffer in{bytes.data(), bytes.size(), 0};
  ZSTD_outBuffer out{frame.data(), frame.size(), 0};
  ZSTD_compressStream2(context.get(), &out, &in, ZSTD_e_flush);
  ZSTD_compressStream2(context.get(), &out, &in, ZSTD_e_end);
  frame.resize(out.pos);
  return frame;
}

}  // namespace

TEST(RelativeIds, AreZigzagDifferences) {
  StorageId last{10};
  EXPECT_EQ(difference_from(last, StorageId{13}), 6U);
  EXPECT_EQ(difference_from(last, StorageId{12}), 1U);
  EXPECT_EQ(difference_from(last, StorageId{12}), 0U);
  EXPECT_EQ(apply_difference(last, 25), StorageId(kMaxStorages - 1));
}

TEST(RelativeIds, ComeBackAsTheyWere) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  StorageId sent{};
  StorageId received{};
  StorageId garbled{};
  for (int i = 0; i < 10000; ++i) {
    const auto id = StorageId(random() % (i % 2 == 0 ? kMaxStorages : 8));
    ASSERT_EQ(apply_difference(received, difference_from(sent, id)), id);
    ASSERT_LT(std::size_t(apply_difference(garbled, random())), kMaxStorages);
  }
}

TEST(Compression, PiecesOfAnySizeComeBackAndRepeatsShrink) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  net::Compressor compressor;
  net::Decompressor decompressor;
  for (const std::size_t size : {1, 300, 1 << 14, (1 << 17) + 1, 3 << 20, 5000}) {
    const std::string piece = noise(random, size);
    ASSERT_TRUE(decompressor.unpack(compressor.pack(piece), size) == piece) << size;
    const std::string_view again = compressor.pack(piece);
    EXPECT_TRUE(size == 1 || size > 1 << 14 || again.size() < 64) << size;
    ASSERT_TRUE(decompressor.unpack(again, size) == piece) << size;
  }
}

TEST(Compression, APieceMustBeWhatItClaims) {
  const auto refused = [](std::string_view piece, std::size_t size, const char* why) {
    expect_error(ErrorKind::kProtocol, why, [&] { net::Decompressor().unpack(piece, size); });
  };
  const std::string zeros(8 << 20, '\0');
  EXPECT_EQ(net::Decompressor().unpack(frame_of("abcd", 20) + frame_of("ef", 20), 6), "abcdef");
  refused(frame_of("abcd", 20), 5, "stated length");
  refused(frame_of(zeros, 20), 100, "stated length");
  refused(frame_of(zeros, 21), zeros.size(), "damaged");
  refused("not zstd", 8, "damaged");
  refused("", 8, "stated length");
}

TEST(Pacing, HoldsABatchForAShareOfTheDelayAndForABacklog) {
  const client::Pacing::Clock::time_point start;
  client::Pacing pacing;
  EXPECT_EQ(pacing.holding_time(start), 1ms);
  pacing.note_sent(start);
  pacing.note_receipt(start + 40ms);
  EXPECT_FALSE(pacing.is_near());
  EXPECT_TRUE(pacing.has_caught_up(start + 40ms));

  pacing.note_sent(start + 100ms);
  EXPECT_EQ(pacing.holding_time(start + 132ms), 4ms);
  EXPECT_EQ(pacing.holding_time(start + 150ms), 10ms);
  EXPECT_EQ(pacing.holding_time(start + 10s), 20ms);
  EXPECT_FALSE(pacing.has_caught_up(start + 10s));

  pacing.note_receipt(start + 10s);
  pacing.note_sent(start + 11s);
  pacing.note_receipt(start + 11s + 100us);
  EXPECT_TRUE(pacing.is_near());
  EXPECT_FALSE(pacing.has_caught_up(start + 11s + 100us));
}

}  // namespace teletensor::testing
