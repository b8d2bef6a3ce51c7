// The decoder alone. The bytes are written out as the schema specifies them.

#include "server/worker/decoder.h"

#include "shared/ops/call_writer.h"
#include "shared/tensor/shape.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

using namespace std::string_view_literals;

struct Decoding : ::testing::Test {
  auto next(std::string_view bytes) {
    ByteReader code(bytes);
    auto decoded = decoder.next(code, data);
    EXPECT_TRUE(code.done());
    return decoded;
  }

  template <class Instruction>
  Instruction next_is(std::string_view bytes) {
    return std::get<Instruction>(std::get<instruction::Any>(next(bytes)));
  }

  server::Decoder decoder{2};
  ByteReader data{"abcde"};
};

TEST_F(Decoding, EachKindOfInstructionHasItsOwnLastId) {
  EXPECT_EQ(next_is<instruction::Free>("\1\6").id.value, StorageId{6});
  decoder.use_relative_ids();
  EXPECT_EQ(next_is<instruction::Free>("\1\6").id.value, StorageId{3});
  const auto allocation = next_is<instruction::Allocate>("\0\2\1\x80\1"sv);
  EXPECT_EQ(allocation.id.value, StorageId{1});
  EXPECT_EQ(allocation.device, DeviceId{1});
  EXPECT_EQ(allocation.size_bytes, 128U);
  EXPECT_EQ(next_is<instruction::Free>("\1\1").id.value, StorageId{2});
}

TEST_F(Decoding, WritesTakeTheBatchsDataInTurn) {
  EXPECT_EQ(next_is<instruction::Write>("\2\1\7\2").bytes, "ab");
  EXPECT_EQ(next_is<instruction::Write>("\2\1\7\2").bytes, "cd");
  expect_error(ErrorKind::kProtocol, "cut short", [&] { next("\2\1\7\2"); });
}

TEST_F(Decoding, ACallIsAValueThatNeedsNoStorage) {
  const Layout layout = contiguous_layout(DType::kF32, {2});
  CallWriter writer("core::exp", DeviceId{}, DType::kF32, false, 1);
  writer.tensor(layout.view(), {}, StorageId{}, 0);
  decoder.define(writer.signature({layout}));
  const server::OpCall& call = *std::get<server::OpCall*>(next("\x10\x0b\3\x09"));
  EXPECT_EQ(call.definition->signature.op, "core::exp");
  EXPECT_EQ(call.tensors.at(0).id, StorageId{5});
  EXPECT_EQ(std::get<View>(call.operands.at(0)).offset, 3U);
  EXPECT_EQ(call.outputs, std::vector{StorageId{9}});
  decoder.forget();
  expect_error(ErrorKind::kProtocol, "not defined", [&] { next("\x10\x0b\3\x09"); });
}

TEST_F(Decoding, WhatTheSessionLacksIsAProtocolError) {
  expect_error(ErrorKind::kProtocol, "no instruction 16383", [&] { next("\xff\x7f"); });
  expect_error(ErrorKind::kProtocol, "device 2", [&] { next("\x0b\2"); });
}

}  // namespace
}  // namespace teletensor::testing
