#include "shared/net/tls_stream.h"

#include <gtest/gtest.h>
#include <openssl/ssl.h>

#include <array>
#include <random>

#include "shared/net/tls_records.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

class TlsPair : public ::testing::Test {
 protected:
  TlsPair() {
    const net::TlsContext servers(key);
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    client = kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop, Descriptor(ends[0])),
                                      net::TlsContext());
    server = kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop, Descriptor(ends[1])), servers);
    auto accepted = server->accept("").eagerlyEvaluate(nullptr);
    loop.run(client->connect(""));
    loop.run(kj::mv(accepted));
  }
  ~TlsPair() noexcept override = default;

  net::EventLoop loop;
  net::PrivateKey key = net::PrivateKey::generate();
  kj::Own<net::TlsStream> client;
  kj::Own<net::TlsStream> server;
};

// Our stream, with OpenSSL's own records at the other end of the socket. That end reads and writes
// memory, so a test decides which of its bytes arrive, and when.
class BesideOpenSsl {
 public:
  BesideOpenSsl(net::EventLoop& loop, const char* suite, bool we_dial) : loop_(loop) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    socket_ = Descriptor(ends[1]);
    const net::TlsContext context(net::PrivateKey::generate());
    ours = kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop, Descriptor(ends[0])), context);
    ssl_.reset(SSL_new(context.get()));
    SSL_set_bio(theirs(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    SSL_set_ciphersuites(theirs(), suite);
    SSL_set_num_tickets(theirs(), 2);
    SSL_set_msg_callback(theirs(), count_updates);
    SSL_set_msg_callback_arg(theirs(), this);
    we_dial ? SSL_set_accept_state(theirs()) : SSL_set_connect_state(theirs());
    finish(we_dial ? ours->connect("") : ours->accept(""), [&] { SSL_do_handshake(theirs()); });
    EXPECT_STREQ(SSL_get_cipher_name(theirs()), suite);
  }

  SSL* theirs() const { return ssl_.get(); }

  // They have written it, but it is not yet on its way.
  std::string& write(std::string_view data) {
    if (!data.empty()) {
      EXPECT_EQ(SSL_write(theirs(), data.data(), int(data.size())), data.size());
    }
    collect();
    return unsent_;
  }

  // What our end reads, up to that many bytes or the end of the stream.
  std::string read(std::size_t size_bytes) {
    buffer.assign(size_bytes + 1, '!');
    std::size_t count = 0;
    finish(ours->tryRead(buffer.data(), size_bytes, size_bytes).then([&](std::size_t done) {
      count = done;
    }));
    EXPECT_EQ(buffer.back(), '!');
    return buffer.substr(0, count);
  }

  // What they read while the promise is kept.
  std::string heard_during(kj::Promise<void> promise) {
    std::string heard;
    finish(kj::mv(promise), [&] {
      for (int count = 0; (count = SSL_read(theirs(), scratch_.data(), scratch_.size())) > 0;)
        heard.append(scratch_.data(), count);
    });
    return heard;
  }

  void hang_up() {
    exchange([] {});
    shutdown(socket_.get(), SHUT_WR);
  }

  kj::Own<net::TlsStream> ours;
  std::string buffer;
  std::size_t bytes_per_turn = SIZE_MAX;
  int updates_heard = 0;

 private:
  static void count_updates(int is_written, int, int type, const void* message, std::size_t, SSL*,
                            void* self) {
    if (is_written == 0 && type == SSL3_RT_HANDSHAKE &&
        *static_cast<const char*>(message) == SSL3_MT_KEY_UPDATE)
      ++static_cast<BesideOpenSsl*>(self)->updates_heard;
  }

  void collect() {
    BIO* const written = SSL_get_wbio(theirs());
    for (int count = 0; (count = BIO_read(written, scratch_.data(), scratch_.size())) > 0;)
      unsent_.append(scratch_.data(), count);
  }

  void exchange(const std::function<void()>& step) {
    for (ssize_t count = 0;
         (count = recv(socket_.get(), scratch_.data(), scratch_.size(), MSG_DONTWAIT)) > 0;)
      BIO_write(SSL_get_rbio(theirs()), scratch_.data(), int(count));
    step();
    collect();
    const ssize_t sent =
        send(socket_.get(), unsent_.data(), std::min(unsent_.size(), bytes_per_turn),
             MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) unsent_.erase(0, sent);
  }

  kj::Promise<void> keep_exchanging(const std::function<void()>& step) {
    exchange(step);
    return loop_.after({}).then([this, &step] { return keep_exchanging(step); });
  }

  void finish(kj::Promise<void> promise, const std::function<void()>& step = [] {}) {
    loop_.run(loop_.within(std::chrono::seconds(60), promise.exclusiveJoin(keep_exchanging(step))));
    exchange(step);
  }

  net::EventLoop& loop_;
  Descriptor socket_;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
  std::string unsent_;
  std::array<char, 65536> scratch_{};
};

constexpr const char* kUsualSuite = "TLS_AES_128_GCM_SHA256";

template <class Action>
void expect_broken(std::string_view why, const Action& action) {
  try {
    action();
    ADD_FAILURE() << "the stream went on; expected: " << why;
  } catch (const kj::Exception& error) {
    EXPECT_EQ(error.getType(), kj::Exception::Type::DISCONNECTED);
    EXPECT_NE(std::string_view(error.getDescription().cStr()).find(why), std::string_view::npos)
        << error.getDescription().cStr();
  }
}

// A peer that has the key, and seals whatever it likes.
class KeyHolder {
 public:
  explicit KeyHolder(bool is_server = false)
      : key_(suite(), secret_), reader_(suite(), is_server, std::string(32, 'r'), secret_) {}

  // What our end makes of it.
  std::string send(int type, std::string_view content) {
    std::string record(content.size() + net::kRecordOverheadBytes, '\0');
    key_.seal({net::RecordType(type), content}, record.data());
    return std::string(reader_.open(record, {}));
  }
  void update() { key_.update(); }

 private:
  static const SSL_CIPHER* suite() {
    const std::unique_ptr<SSL, decltype(&SSL_free)> ssl(SSL_new(net::TlsContext().get()), SSL_free);
    return SSL_CIPHER_find(ssl.get(), std::array<unsigned char, 2>{0x13, 0x01}.data());
  }

  std::string secret_ = net::random_bytes(32);
  net::TrafficKey key_;
  net::TlsRecords reader_;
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

TEST(TlsRecords, AreOpenSslsInEverySuiteAndEitherRole) {
  net::EventLoop loop;
  for (const char* const suite :
       {kUsualSuite, "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"}) {
    for (const bool we_dial : {false, true}) {
      SCOPED_TRACE(concat(suite, we_dial ? " as the client" : " as the server"));
      BesideOpenSsl pair(loop, suite, we_dial);
      int requests = 0;
      for (const std::size_t size : {1, 15, 16, 16383, 16384, 16385, 300'000}) {
        const std::string data = net::random_bytes(size);
        const bool asks = size % 2 == 0;
        requests += int(asks);
        SSL_key_update(pair.theirs(),
                       asks ? SSL_KEY_UPDATE_REQUESTED : SSL_KEY_UPDATE_NOT_REQUESTED);
        pair.write(data);
        EXPECT_TRUE(pair.read(size) == data) << size;
        EXPECT_TRUE(pair.heard_during(pair.ours->write(data.data(), size)) == data) << size;
        EXPECT_EQ(pair.updates_heard, requests);
      }
    }
  }
}

TEST(TlsRecords, MayBePaddedAndCutAnywhere) {
  net::EventLoop loop;
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&](int bits) { return 1 + (random() % (1U << (random() % bits))); };
    BesideOpenSsl pair(loop, kUsualSuite, seed % 2 == 0);
    SSL_set_block_padding(pair.theirs(), seed % 3 == 0 ? 0 : 4096);
    std::string sent;
    while (sent.size() < 100'000) {
      // Zeros at the end of the data are not padding.
      const std::string data = net::random_bytes(draw(17)) + std::string(random() % 3, '\0');
      pair.write(data);
      sent += data;
    }
    std::string received;
    while (received.size() < sent.size()) {
      pair.bytes_per_turn = 2 + draw(18);
      received += pair.read(std::min<std::size_t>(draw(17), sent.size() - received.size()));
    }
    EXPECT_TRUE(received == sent) << "seed " << seed;
  }
}

TEST(TlsRecords, KeysAreUpdatedAsTheyAreWritten) {
  net::EventLoop loop;
  BesideOpenSsl pair(loop, kUsualSuite, true);
  std::string sent(140'000, '\0');
  for (std::size_t i = 0; i < sent.size(); ++i) {
    sent[i] = char(i);
    pair.ours->queue({&sent[i], 1});
    ASSERT_EQ(pair.heard_during(pair.ours->flush()), sent.substr(i, 1));
  }
  EXPECT_EQ(pair.updates_heard, 2);
}

TEST(TlsRecords, AChangeToAnyByteBreaksTheStreamAndGivesNoData) {
  net::EventLoop loop;
  const std::string data = "0123456789abcdef";
  for (std::size_t at = 0; at < data.size() + net::kRecordOverheadBytes; ++at) {
    SCOPED_TRACE(at);
    BesideOpenSsl pair(loop, kUsualSuite, false);
    pair.write(data).at(at) ^= 2;
    pair.write(std::string(1000, 'x'));  // For a record that now seems longer.
    expect_broken("a TLS record", [&] { pair.read(data.size()); });
    EXPECT_EQ(pair.buffer.find_first_of(data), std::string::npos);
    expect_broken("is broken", [&] { pair.read(1); });
    expect_broken("is broken", [&] { loop.run(pair.ours->write("x", 1)); });
  }
}

TEST(TlsRecords, OneThatIsRepeatedDroppedOrOfAnImpossibleSizeBreaksTheStream) {
  net::EventLoop loop;
  const auto expect_refused = [&](std::string_view why, const auto& change) {
    BesideOpenSsl pair(loop, kUsualSuite, false);
    change(pair.write("a"));
    pair.write("b");
    expect_broken(why, [&] { pair.read(2); });
  };
  expect_refused("damaged", [](std::string& wire) { wire += std::string(wire); });
  expect_refused("damaged", [](std::string& wire) { wire.clear(); });
  for (const int length : {0, 16, 16384 + 18, 65535}) {
    expect_refused("bad header", [&](std::string& wire) {
      wire[3] = char(length >> 8);
      wire[4] = char(length);
    });
  }
}

TEST(TlsRecords, OnlyAnAnnouncedEndIsACleanOne) {
  net::EventLoop loop;
  BesideOpenSsl polite(loop, kUsualSuite, true);
  polite.write("last");
  SSL_shutdown(polite.theirs());
  polite.write("") += "what follows is ignored";
  EXPECT_EQ(polite.read(10), "last");
  EXPECT_EQ(polite.read(10), "");
  polite.ours->shutdownWrite();
  polite.heard_during(kj::READY_NOW);
  EXPECT_NE(SSL_get_shutdown(polite.theirs()) & SSL_RECEIVED_SHUTDOWN, 0);

  for (const std::size_t missing_bytes : {0, 1, 24}) {
    BesideOpenSsl abrupt(loop, kUsualSuite, false);
    std::string& wire = abrupt.write("last");
    wire.resize(wire.size() - missing_bytes);
    abrupt.hang_up();
    expect_broken("the connection was closed", [&] { abrupt.read(10); });
  }
}

TEST(TlsRecords, AHandshakeMessageMaySpanThem) {
  using namespace std::string_view_literals;
  KeyHolder server(true);
  // A ticket of two bytes, and then a key update.
  for (const std::string_view part : {"\4\0"sv, "\0\2a"sv, "b\30\0\0"sv, "\1\0"sv})
    EXPECT_EQ(server.send(22, part), "");
  server.update();
  EXPECT_EQ(server.send(23, ""), "");
  EXPECT_EQ(server.send(21, "\1\132"), "");  // user_canceled only comes before an end.
  EXPECT_EQ(server.send(23, "data"), "data");
}

TEST(TlsRecords, APeerWithTheKeyMustStillKeepTheRules) {
  using namespace std::string_view_literals;
  const auto refused = [](KeyHolder&& peer, int type, std::string_view content, const char* why) {
    expect_error(ErrorKind::kProtocol, why, [&] { peer.send(type, content); });
  };
  refused(KeyHolder(), 0, "\0\0\0"sv, "unexpected TLS record");  // Nothing but padding.
  refused(KeyHolder(), 20, "\1", "unexpected TLS record");
  refused(KeyHolder(), 21, "\2", "unexpected TLS record");
  refused(KeyHolder(), 22, "", "unexpected TLS record");
  refused(KeyHolder(), 21, "\2\50", "handshake failure");
  refused(KeyHolder(), 22, "\4\0\0\0"sv, "unexpected TLS message");      // A ticket from a client.
  refused(KeyHolder(true), 22, "\4\1\0\0"sv, "unexpected TLS message");  // A huge one.
  refused(KeyHolder(true), 22, "\15\0\0\0"sv, "unexpected TLS message");
  for (const std::string_view update : {"\30\0\0\0"sv, "\30\0\0\1\2"sv, "\30\0\0\1\0\30"sv})
    refused(KeyHolder(), 22, update, "unexpected TLS message");
  KeyHolder interrupting;
  interrupting.send(22, "\30");
  refused(std::move(interrupting), 23, "data", "unexpected TLS record");
}

}  // namespace teletensor::testing
