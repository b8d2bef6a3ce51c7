#include "shared/net/tls_stream.h"

#include <gtest/gtest.h>
#include <openssl/ssl.h>

#include <array>
#include <random>

namespace teletensor::testing {
namespace {

class TlsPair : public ::testing::Test {
 protected:
  TlsPair() { connect(net::TlsContext(key)); }
  ~TlsPair() noexcept override = default;

  void connect(const net::TlsContext& servers) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    client = kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop, Descriptor(ends[0])),
                                      net::TlsContext());
    server = kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop, Descriptor(ends[1])), servers);
    auto accepted = server->accept("").eagerlyEvaluate(nullptr);
    loop.run(client->connect(""));
    loop.run(kj::mv(accepted));
  }

  net::EventLoop loop;
  net::PrivateKey key = net::PrivateKey::generate();
  kj::Own<net::TlsStream> client;
  kj::Own<net::TlsStream> server;
};

}  // namespace

TEST_F(TlsPair, ThePeersPinIsItsKeys) { EXPECT_EQ(client->peer_pin(), key.pin()); }

TEST_F(TlsPair, PiecesOfAnySizeArriveInOrder) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const std::string sent = net::random_bytes(1 + (random() % 2'000'000));
    std::vector<kj::ArrayPtr<const kj::byte>> pieces;
    for (std::size_t at = 0; at < sent.size(); at += pieces.back().size()) {
      const std::size_t size =
          std::min<std::size_t>(random() >> (12 + (random() % 20)), sent.size() - at);
      pieces.push_back(kj::arrayPtr(sent.data() + at, size).asBytes());
    }
    auto writing =
        client->write(kj::arrayPtr(pieces.data(), pieces.size())).eagerlyEvaluate(nullptr);
    std::string received(sent.size(), '\0');
    loop.run(server->read(received.data(), received.size()));
    loop.run(kj::mv(writing));
    EXPECT_TRUE(received == sent) << "seed " << seed;
  }
}

TEST_F(TlsPair, KeysAreUpdatedAsRecordsAreWritten) {
  static int updates = 0;
  const net::TlsContext watching(key);
  SSL_CTX_set_msg_callback(watching.get(), [](int is_written, int, int type, const void* message,
                                              std::size_t, SSL*, void*) {
    if (is_written == 0 && type == SSL3_RT_HANDSHAKE &&
        *static_cast<const char*>(message) == SSL3_MT_KEY_UPDATE)
      ++updates;
  });
  connect(watching);
  for (int i = 0; i < 140'000; ++i) {
    const char sent = char(i);
    char received = 0;
    loop.run(client->write(&sent, 1));
    loop.run(server->read(&received, 1));
    ASSERT_EQ(received, sent);
  }
  EXPECT_EQ(updates, 2);
}

TEST_F(TlsPair, WritingToAClosedPeerIsAnErrorNotASignal) {
  server = nullptr;
  EXPECT_THROW(loop.run(client->write("x", 1)), kj::Exception);
}

TEST_F(TlsPair, InputPastTheLimitBreaksTheConnection) {
  server->limit_input(server->traffic().received_bytes + 100);
  std::string bytes(1000, 'x');
  loop.run(client->write(bytes.data(), bytes.size()));
  EXPECT_THROW(loop.run(server->read(bytes.data(), bytes.size())), kj::Exception);
}

}  // namespace teletensor::testing
