// What a server does with calls that the PyTorch device would never make.

#include <random>

#include "client/connection/connection.h"
#include "client/connection/handshake.h"
#include "client/store/store.h"
#include "shared/net/compression.h"
#include "shared/ops/call_writer.h"
#include "tests/cpp/expect_error.h"
#include "tests/cpp/test_server.h"

namespace teletensor::testing {
namespace {

using namespace std::chrono_literals;
using namespace std::string_view_literals;

// A session that holds the bytes "abcd".
struct Client {
  Client() { stream.upload(bytes, 0, "abcd", nullptr); }

  std::string read(StorageId id, std::uint64_t offset = 0, std::size_t length = 4) {
    std::string found(length, '\0');
    stream.download(id, offset, found);
    return found;
  }

  // Runs an op of one uint8 vector, then a None, that returns `declared`.
  StorageId run(std::string_view op, StorageId id, std::int64_t size, std::int64_t stride,
                std::uint64_t offset, const Layout& declared = {DType::kU8, {4}, {1}}) {
    CallWriter call(op, DeviceId{0}, DType::kF32, false, 2);
    call.tensor({DType::kU8, {&size, 1}, {&stride, 1}}, {}, id, offset);
    call.none();
    if (schema_digest) call.set_schema_digest(*schema_digest);
    client::EncodedSignature signature{call.signature({declared})};
    StorageId output{};
    stream.run(signature, call.operands(), {&output, 1});
    return output;
  }

  std::optional<std::uint64_t> schema_digest;
  client::Connection connection{server_link(), {}};
  client::Stream& stream = connection.stream();
  StorageId bytes = stream.allocate(DeviceId{0}, 4);
};

// Each test leaves a bystander's session, and its own, unharmed.
class BadCall : public ::testing::Test {
 protected:
  void TearDown() override {
    static Client bystander;
    EXPECT_EQ(bystander.read(bystander.bytes), "abcd");
    EXPECT_EQ(own.read(own.run("aten::clone", own.bytes, 4, 1, 0)), "abcd");
  }

  Client own;
};

TEST_F(BadCall, AFileOfTheStoreIsNoMemoryAndKeepsToItsBounds) {
  client::Stream& stream = own.stream;
  const std::string header = R"({"x":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}})";
  const auto fails = [&](std::string_view why, const auto& action) {
    action();
    expect_error(ErrorKind::kValue, why, [&] { stream.synchronize(); });
  };
  const auto save = [&](std::uint64_t offset, std::uint64_t size_bytes, std::uint64_t announced) {
    client::StoreDraft draft(stream, "bounds", header, announced);
    draft.append(own.bytes, offset, size_bytes);
    draft.finish();
  };
  save(0, 4, 4);
  fails("lie outside a storage", [&] { save(1, 4, 4); });
  fails("lie outside a storage", [&] { save(0, UINT64_MAX, 4); });
  fails("more bytes than were announced", [&] { save(0, 4, 3); });
  fails("fewer bytes than were announced", [&] { save(0, 3, 4); });
  fails("is not a file", [&] { stream.send_to_store(instruction::Finish{own.bytes}); });

  const client::StoreEntry entry(stream, {}, "bounds");
  fails("opened for reading", [&] { stream.upload(entry.id(), 0, "x", nullptr); });
  fails("lie outside a storage", [&] { own.run("aten::clone", entry.id(), 4, 1, 0); });
  fails("lie outside a storage", [&] { entry.load(0, own.bytes, 1, 4); });
  fails("lie outside its", [&] { entry.load(1, stream.allocate({}, 4), 0, 4); });
  const auto rows = [&](StorageId file, std::int64_t count) {
    CallWriter call("store::rows", {}, DType::kF32, false, 5);
    call.tensor(Layout(DType::kU8, {0}, {1}).view(), {}, file, 0);
    call.host_tensor(Layout(DType::kI32, {2}, {1}).view(), false, "\1\0\0\0\0\0\0\0"sv);
    call.integer(std::int64_t(entry.extent().header_bytes));
    call.integer(count);
    call.none();
    client::EncodedSignature signature{call.signature({Layout(DType::kU8, {2, 2}, {2, 1})})};
    StorageId output{};
    stream.run(signature, call.operands(), {&output, 1});
    return output;
  };
  fails("the rows lie outside", [&] { rows(entry.id(), INT64_MAX); });
  fails("only from an open entry", [&] { rows(own.bytes, 2); });
  EXPECT_EQ(own.read(rows(entry.id(), 2)), "cdab");
}

// Submits batches as they are given, until the server ends the session.
class RawSession {
 public:
  // Returns the server's reason for ending the session, or "" if it ran the batch.
  template <class Fill>
  std::string submit(const Fill& fill, int times = 1) {
    kj::Promise<void> last = nullptr;
    for (int i = 0; i < times; ++i) {
      auto request = attached_.session.submitRequest();
      request.initBatch().setNumber(++number_);
      fill(request.getBatch());
      last = request.send().ignoreResult();
    }
    loop_.run(loop_.within(20s, last.catch_([](kj::Exception&&) {})));
    return reason_;
  }

  std::string submit_code(std::string_view code) {
    return submit([&](wire::Batch::Builder batch) { batch.setCode(net::as_data(code)); });
  }

 private:
  struct Listener final : wire::Listener::Server {
    explicit Listener(std::string& out) : reason(out) {}
    kj::Promise<void> ended(EndedContext context) override {
      reason = context.getParams().getReason();
      return kj::READY_NOW;
    }
    std::string& reason;
  };

  std::string reason_;
  std::uint64_t number_ = 0;
  net::EventLoop loop_;
  client::Attached attached_ = client::attach(loop_, server_link(), kj::heap<Listener>(reason_),
                                              std::make_shared<net::Traffic>(), kj::NEVER_DONE,
                                              wire::Entrance::Backend::LIBTORCH);
};

void expect_ended(const std::string& reason, std::string_view part) {
  EXPECT_NE(reason.find(part), std::string::npos) << reason;
}

}  // namespace

TEST_F(BadCall, AViewOutsideItsStorageFails) {
  const auto outside = [&](std::int64_t size, std::int64_t stride, std::uint64_t offset) {
    expect_error(ErrorKind::kValue, "outside",
                 [&] { own.read(own.run("aten::clone", own.bytes, size, stride, offset)); });
  };
  outside(4, 1, 1);
  outside(4, 2, 0);
  outside(4, 1, ~std::uint64_t{0});
  expect_error(ErrorKind::kValue, "outside", [&] { own.read(own.bytes, ~std::uint64_t{0}, 2); });
  own.stream.upload(own.bytes, 3, "xy", nullptr);
  expect_error(ErrorKind::kValue, "outside", [&] { own.stream.synchronize(); });
}

TEST_F(BadCall, AnUnknownIdFails) {
  expect_error(ErrorKind::kValue, "no storage 99", [&] { own.read(StorageId{99}); });
  own.run("aten::clone", StorageId{99}, 4, 1, 0);
  expect_error(ErrorKind::kValue, "no storage 99", [&] { own.stream.synchronize(); });
}

TEST_F(BadCall, OpsOffTheAllowlistAreRefused) {
  for (const char* op :
       {"aten::from_file", "aten::save", "aten::_print", "aten::_sparse_coo_tensor_unsafe",
        "aten::_sparse_csr_tensor_unsafe", "aten::_nested_view_from_buffer", "aten::as_strided",
        "aten::_reshape_alias_copy", "aten::set_.source_Storage", "aten::resize_",
        "aten::_unsafe_view"}) {
    expect_error(ErrorKind::kUnsupported, "does not run this op",
                 [&] { own.read(own.run(op, own.bytes, 4, 1, 0)); });
  }
  // LibTorch defines these itself, and torchvision keeps the last apart from its own ops.
  for (const char* op : {"prim::Print", "c10d::broadcast_", "quantized::add",
                         "profiler::_record_function_enter", "image::write_file"}) {
    expect_error(ErrorKind::kUnsupported, "has not loaded the op library",
                 [&] { own.read(own.run(op, own.bytes, 4, 1, 0)); });
  }
}

TEST_F(BadCall, ACallThatDoesNotFitItsOpFails) {
  const auto fails = [&](ErrorKind kind, const char* part, const char* op, const Layout& declared) {
    expect_error(kind, part, [&] { own.read(own.run(op, own.bytes, 4, 1, 0, declared)); });
  };
  const Layout right(DType::kU8, {4}, {1});
  fails(ErrorKind::kRuntime, "expected a result", "aten::clone", {DType::kU8, {400}, {1}});
  fails(ErrorKind::kRuntime, "expected a result", "aten::clone", {DType::kF64, {4}, {1}});
  fails(ErrorKind::kUnsupported, "on the server this op is", "aten::neg", right);
  fails(ErrorKind::kUnsupported, "lacks this op", "aten::clone.missing", right);
  fails(ErrorKind::kRuntime, "Tensor", "aten::mul.Tensor", right);
}

TEST_F(BadCall, AnOpWhoseSchemaDiffersIsRefusedByName) {
  const auto clone_as = [&](std::string_view schema) {
    std::uint64_t digest = 14695981039346656037U;
    for (const char letter : schema) digest = (digest ^ std::uint8_t(letter)) * 1099511628211U;
    own.schema_digest = digest;
    return own.read(own.run("aten::clone", own.bytes, 4, 1, 0));
  };
  for (const char* const other : {"Tensor,bool?,;Tensor,;", "Tensor!,int?,;Tensor,;"}) {
    expect_error(ErrorKind::kUnsupported, "on the server this op is aten::clone(",
                 [&] { clone_as(other); });
  }
  EXPECT_EQ(clone_as("Tensor,int?,;Tensor,;"), own.read(own.bytes));
}

TEST(Protocol, MalformedCodeEndsTheSessionWithItsCause) {
  expect_ended(RawSession().submit_code("\xff\x7f"), "no instruction 16383");
  expect_ended(RawSession().submit_code("\x0f\x07\x01\x00"sv), "program 7 is not defined");
  expect_ended(RawSession().submit_code("\x10"), "signature 0 is not defined");
  expect_ended(RawSession().submit_code("\x00\x01\x00\x04\x02\x01\x00\x04"sv), "cut short");
  expect_ended(RawSession().submit_code("\x00\x01\x00\x04\x00\x01\x00\x04"sv), "already exists");
  expect_ended(RawSession().submit_code("\x00\x01\x07\x04"sv), "device 7");
}

TEST(Protocol, IdsAreDifferencesOnceTheClientSaysSo) {
  // Storages 3, 3 + 2 and 5 - 2.
  expect_ended(RawSession().submit_code("\x09\x00\x06\x00\x04\x00\x04\x00\x04\x00\x03\x00\x04"sv),
               "storage 3 already exists");
}

TEST(Protocol, PackedCodeIsHeldToItsLengthAndTheCredit) {
  const auto packed = [](std::string_view piece, std::uint32_t length) {
    return RawSession().submit([&](wire::Batch::Builder batch) {
      batch.setCode(net::as_data(piece));
      batch.setPackedLength(length);
    });
  };
  const std::string piece(net::Compressor().pack("\x06\xff\x7f"));
  expect_ended(packed(piece, 3), "no instruction 16383");
  expect_ended(packed(piece, 2), "stated length");
  expect_ended(packed(piece, wire::MAX_CODE_BYTES + 1), "too large");
  expect_ended(packed("\x06\x06\x06\x06\x06\x06", 6), "damaged");

  net::Compressor compressor;
  const std::string forgets(wire::MAX_CODE_BYTES, '\x06');
  const auto flood = [&](wire::Batch::Builder batch) {
    batch.setCode(net::as_data(compressor.pack(forgets)));
    batch.setPackedLength(forgets.size());
  };
  expect_ended(RawSession().submit(flood, 20), "credit");
}

TEST(Protocol, ARepeatedNumberEndsTheSession) {
  RawSession session;
  EXPECT_EQ(session.submit_code(""), "");
  expect_ended(session.submit([](wire::Batch::Builder batch) { batch.setNumber(1); }),
               "in place of 2");
}

TEST(Protocol, AFalseAcknowledgementOrLengthHarmsNothing) {
  RawSession session;
  EXPECT_EQ(session.submit_code("\x00\x01\x00\x80\x80\x40"sv), "");
  const auto read = [](wire::Batch::Builder batch) {
    batch.setAcknowledged(~std::uint64_t{0});
    batch.getWait().initRead().setStorage(1);
    batch.getWait().getRead().setLength(wire::CHUNK_BYTES - 3);
  };
  for (int round = 0; round < 4; ++round) EXPECT_EQ(session.submit(read, 20), "");
  expect_ended(session.submit([](wire::Batch::Builder batch) {
    batch.setCachedLength(wire::CHUNK_BYTES + 1);
  }),
               "too large");
}

TEST(Protocol, ReadsPastTheCreditEndTheSession) {
  RawSession session;
  EXPECT_EQ(session.submit_code("\x00\x01\x00\x80\x80\x40"sv), "");
  const auto read = [](wire::Batch::Builder batch) {
    auto wanted = batch.getWait().initRead();
    wanted.setStorage(1);
    wanted.setLength(wire::CHUNK_BYTES);
  };
  EXPECT_EQ(session.submit(read, 30), "");
  expect_ended(session.submit(read, 400), "credit");
}

TEST(Protocol, RandomCodeIsRunOrRefusedWithACause) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    std::mt19937 random(seed);
    RawSession session;
    std::string reason;
    for (int batch = 0; batch < 1000 && reason.empty(); ++batch) {
      reason = session.submit_code(std::string{char(random() % 7), char(random() % 8)});
    }
    expect_ended(reason, "broke the protocol");
  }
}

}  // namespace teletensor::testing
