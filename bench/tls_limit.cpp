// The limit that teletensor's transfers are measured against: one loopback connection of TLS 1.3
// with AES-128-GCM, on blocking sockets, with many records per system call. It sends 1 GiB between
// two buffers that have been touched, times 32-byte round trips, and prints one line of JSON.
//
// `tls-limit CONNECTIONS BYTES` instead times that many connections at once, each sending that
// much.

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

constexpr size_t kBulkBytes = size_t{1} << 30;
constexpr size_t kMaxIoBytes = size_t{1} << 20;
constexpr size_t kTlsBufferBytes = size_t{256} << 10;  // Ciphertext per system call.
constexpr size_t kPingBytes = 32;
constexpr int kBulkRounds = 3;
constexpr int kPingRounds = 2000;
constexpr unsigned kTimeoutSeconds = 55;

void require(bool ok, const char* what) {
  if (ok) return;
  std::fprintf(stderr, "tls_limit: %s failed\n", what);
  ERR_print_errors_fp(stderr);
  std::exit(1);
}

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// A context for both ends: it presents a fresh certificate and trusts only that one.
SSL_CTX* make_tls_context() {
  EVP_PKEY* key = EVP_EC_gen("P-256");
  X509* cert = X509_new();
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  require(key && cert && context, "TLS allocation");
  X509_gmtime_adj(X509_getm_notBefore(cert), -60);
  X509_gmtime_adj(X509_getm_notAfter(cert), 3600);
  X509_NAME* name = X509_get_subject_name(cert);
  const unsigned char common_name[] = "tls_limit";
  require(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, common_name, -1, -1, 0) &&
              X509_set_issuer_name(cert, name) && X509_set_pubkey(cert, key) &&
              X509_sign(cert, key, EVP_sha256()),
          "certificate creation");
  require(SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
              SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
              SSL_CTX_use_certificate(context, cert) && SSL_CTX_use_PrivateKey(context, key) &&
              X509_STORE_add_cert(SSL_CTX_get_cert_store(context), cert),
          "TLS configuration");
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, kTlsBufferBytes);
  X509_free(cert);
  EVP_PKEY_free(key);
  return context;
}

enum class Role : std::uint8_t { kClient, kServer };

// Owns a connected socket.
class Connection {
 public:
  Connection(int fd, SSL_CTX* tls, Role role) : fd_(fd) {
    const int on = 1;
    require(setsockopt(fd_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "socket setup");
    ssl_ = SSL_new(tls);
    BIO* buffer = BIO_new(BIO_f_buffer());
    require(ssl_ && buffer && BIO_set_write_buffer_size(buffer, kTlsBufferBytes), "TLS setup");
    SSL_set_bio(ssl_, BIO_new_socket(fd_, BIO_NOCLOSE),
                BIO_push(buffer, BIO_new_socket(fd_, BIO_NOCLOSE)));
    if (role == Role::kClient) SSL_set_verify(ssl_, SSL_VERIFY_PEER, nullptr);
    require((role == Role::kClient ? SSL_connect(ssl_) : SSL_accept(ssl_)) == 1, "TLS handshake");
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    SSL_free(ssl_);
    close(fd_);
  }

  void send(const char* data, size_t size) {
    for (size_t done = 0; done < size;) {
      const int step = static_cast<int>(std::min(size - done, kMaxIoBytes));
      const ssize_t n = SSL_write(ssl_, data + done, step);
      require(n > 0, "send");
      done += n;
    }
    require(BIO_flush(SSL_get_wbio(ssl_)) == 1, "flush");
  }

  void receive(char* data, size_t size) {
    for (size_t done = 0; done < size;) {
      const int step = static_cast<int>(std::min(size - done, kMaxIoBytes));
      const ssize_t n = SSL_read(ssl_, data + done, step);
      require(n > 0, "receive");
      done += n;
    }
  }

 private:
  int fd_;
  SSL* ssl_ = nullptr;
};

void serve(Connection& peer, std::vector<char>& bulk) {
  char ping[kPingBytes] = {};
  for (int i = 0; i < kPingRounds; ++i) {
    peer.receive(ping, sizeof ping);
    peer.send(ping, sizeof ping);
  }
  for (int i = 0; i < kBulkRounds; ++i) {
    peer.receive(bulk.data(), bulk.size());
    peer.send(ping, 1);
  }
}

struct Result {
  double gigabytes_per_second;
  double round_trip_us;
};

Result measure(Connection& peer, const std::vector<char>& bulk) {
  char ping[kPingBytes] = {};
  std::vector<double> round_trips, rates;
  for (int i = 0; i < kPingRounds; ++i) {
    const double start = now_seconds();
    peer.send(ping, sizeof ping);
    peer.receive(ping, sizeof ping);
    round_trips.push_back((now_seconds() - start) * 1e6);
  }
  for (int i = 0; i < kBulkRounds; ++i) {
    const double start = now_seconds();
    peer.send(bulk.data(), bulk.size());
    peer.receive(ping, 1);
    rates.push_back(bulk.size() / (now_seconds() - start) / 1e9);
  }
  return {median(rates), median(round_trips)};
}

// The two ends of a loopback connection.
std::pair<int, int> connected_sockets() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int dialled = socket(AF_INET, SOCK_STREAM, 0);
  require(bind(listener, generic, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, generic, &length) == 0 &&
              connect(dialled, generic, length) == 0,
          "connect");
  const int accepted = accept(listener, nullptr, nullptr);
  close(listener);
  return {dialled, accepted};
}

double seconds_side_by_side(SSL_CTX* tls, int connections, size_t bytes) {
  alarm(kTimeoutSeconds);
  std::vector<double> marks;
  std::barrier line(2 * connections, [&]() noexcept { marks.push_back(now_seconds()); });
  const auto end = [&](int fd, Role role) {
    Connection peer(fd, tls, role);
    std::vector<char> bulk(bytes, 1);
    for (int round = 0; round <= kBulkRounds; ++round) {
      line.arrive_and_wait();
      role == Role::kClient ? peer.send(bulk.data(), bytes) : peer.receive(bulk.data(), bytes);
    }
    line.arrive_and_wait();
  };
  std::vector<std::thread> threads;
  for (int i = 0; i < connections; ++i) {
    const auto [dialled, accepted] = connected_sockets();
    threads.emplace_back(end, dialled, Role::kClient);
    threads.emplace_back(end, accepted, Role::kServer);
  }
  for (std::thread& thread : threads) thread.join();
  std::vector<double> seconds;  // The first round only warms up.
  for (size_t i = 2; i < marks.size(); ++i) seconds.push_back(marks[i] - marks[i - 1]);
  return median(seconds);
}

Result run(SSL_CTX* tls) {
  const auto [fd, accepted] = connected_sockets();
  const pid_t server = fork();
  require(server >= 0, "fork");
  alarm(kTimeoutSeconds);                 // Neither process can hang or be left behind.
  std::vector<char> bulk(kBulkBytes, 1);  // Filled after the fork, so no page faults are timed.
  if (server == 0) {
    close(fd);
    Connection peer(accepted, tls, Role::kServer);
    serve(peer, bulk);
    _exit(0);
  }
  close(accepted);
  Connection peer(fd, tls, Role::kClient);
  const Result result = measure(peer, bulk);
  int status = 0;
  require(waitpid(server, &status, 0) == server && status == 0, "server");
  return result;
}

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);
  SSL_CTX* context = make_tls_context();
  if (argc == 3) {
    std::printf("{\"seconds\":%.6f}\n",
                seconds_side_by_side(context, int(std::strtol(argv[1], nullptr, 10)),
                                     std::strtoull(argv[2], nullptr, 10)));
    return 0;
  }
  const Result tls = run(context);
  SSL_CTX_free(context);
  std::printf("{\"gb_per_s\":%.3f,\"round_trip_us\":%.1f}\n", tls.gigabytes_per_second,
              tls.round_trip_us);
}
