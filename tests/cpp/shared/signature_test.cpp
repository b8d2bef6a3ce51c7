#include "shared/ops/signature.h"

#include <random>

#include "shared/ops/call_writer.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

using namespace std::string_view_literals;

// Written out from the schema's grammar: a call "f" of a 300-element float32 tensor to update, the
// integer -2 and a real number, that returns one int64 scalar.
constexpr auto kSignature =
    "\x01"
    "f"
    "\x00\x0b\x00\x03"
    "\x08\x01\x0b\x01\xac\x02\x01"
    "\x02\x03"
    "\x0d"
    "\x02\x01\x08\x00"sv;

}  // namespace

TEST(Signature, IsEncodedAsTheSchemaSays) {
  const std::array<std::int64_t, 1> size = {300};
  const std::array<std::int64_t, 1> stride = {1};
  CallWriter writer("f", DeviceId{0}, DType::kF32, false, 3);
  writer.tensor({DType::kF32, size, stride}, {Access::kUpdate}, StorageId{5}, 7);
  writer.integer(-2);
  writer.real(2.0);
  EXPECT_EQ(writer.signature({Layout(DType::kI64, {}, {})}), kSignature);
  EXPECT_EQ(writer.operands().bytes.view(), "\x0b\x07\0\0\0\0\0\0\0\x40"sv);
  EXPECT_EQ(Signature::decode(kSignature).describe(), "f(float32[300], -2, number)");
}

TEST(Signature, EveryTruncationIsRefused) {
  for (std::size_t length = 0; length < kSignature.size(); ++length) {
    expect_error(ErrorKind::kProtocol, "",
                 [&] { Signature::decode(kSignature.substr(0, length)); });
  }
}

TEST(Signature, DamageDecodesOrIsAProtocolError) {
  for (unsigned seed = 0; seed < 20000; ++seed) {
    std::mt19937 random(seed);
    std::string bytes(kSignature);
    for (int i = 0; i < 3; ++i)
      bytes[random() % bytes.size()] = static_cast<char>(random() >> (random() % 32));
    try {
      EXPECT_FALSE(Signature::decode(bytes).describe().empty()) << "seed " << seed;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kProtocol) << "seed " << seed;
    }
  }
}

}  // namespace teletensor::testing
