#include "shared/net/tls_stream.h"

#include <netinet/in.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "shared/base/error.h"
#include "shared/net/tls_records.h"

namespace teletensor::net {
namespace {

constexpr std::size_t kBytesPerSystemCall = std::size_t{1} << 20;

std::uint16_t port_of(int socket, decltype(getsockname)& get_name) {
  sockaddr_in6 address{};  // Its port is where an IPv4 address has its own.
  socklen_t size = sizeof address;
  if (get_name(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) return 0;
  const bool is_tcp = address.sin6_family == AF_INET || address.sin6_family == AF_INET6;
  return is_tcp ? ntohs(address.sin6_port) : 0;
}

}  // namespace

// What the handshake yields for application data.
struct TlsStream::Secrets {
  ~Secrets() {
    OPENSSL_cleanse(own.data(), own.size());
    OPENSSL_cleanse(peers.data(), peers.size());
  }

  std::string own;
  std::string peers;
  bool own_is_used = false;  // OpenSSL has written something since it told of that one.
};

TlsContext::TlsContext() : context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  // AES-128 first: it is the fastest wherever the processor has AES instructions.
  check_openssl(context_ != nullptr && SSL_CTX_set_min_proto_version(get(), TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_ciphersuites(get(),
                                             "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:"
                                             "TLS_CHACHA20_POLY1305_SHA256") == 1 &&
                    SSL_CTX_set_num_tickets(get(), 0) == 1,
                "set up TLS");
  SSL_CTX_set_keylog_callback(get(), TlsStream::note_secret);
}

TlsContext::TlsContext(const PrivateKey& key) : TlsContext() {
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(X509_new(), X509_free);
  X509* const x509 = certificate.get();
  check_openssl(x509 != nullptr, "make a certificate");
  X509_NAME* const name = X509_get_subject_name(x509);
  const auto* const common_name = reinterpret_cast<const unsigned char*>("teletensor");
  // Clients trust the pin and ignore the dates.
  check_openssl(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, common_name, -1, -1, 0) == 1 &&
                    X509_set_issuer_name(x509, name) == 1 &&
                    ASN1_TIME_set_string(X509_getm_notBefore(x509), "200101000000Z") == 1 &&
                    ASN1_TIME_set_string(X509_getm_notAfter(x509), "99991231235959Z") == 1 &&
                    X509_set_pubkey(x509, key.get()) == 1 &&
                    X509_sign(x509, key.get(), nullptr) > 0 &&
                    SSL_CTX_use_certificate(get(), x509) == 1 &&
                    SSL_CTX_use_PrivateKey(get(), key.get()) == 1,
                "make a certificate");
}

TlsContext::TlsContext(const std::string& chain_path, const std::string& key_path) : TlsContext() {
  const auto check = [](int status, std::string_view what, const std::string& path) {
    if (status == 1) return;
    const std::string why =
        access(path.c_str(), R_OK) != 0 ? describe_errno(errno) : take_openssl_error();
    throw Error(ErrorKind::kFile, "can't use the ", what, " '", printable(path), "': ", why,
                "; the certificate and its private key must be PEM files, with no passphrase");
  };
  SSL_CTX_set_default_passwd_cb(get(), [](char*, int, int, void*) { return -1; });
  check(SSL_CTX_use_certificate_chain_file(get(), chain_path.c_str()), "certificate", chain_path);
  check(SSL_CTX_use_PrivateKey_file(get(), key_path.c_str(), SSL_FILETYPE_PEM), "private key",
        key_path);
  check(SSL_CTX_check_private_key(get()), "private key", key_path);
}

void TlsContext::trust_authorities() const {
  check_openssl(SSL_CTX_set_default_verify_paths(get()) == 1, "load the certificate authorities");
  if (std::getenv("SSL_CERT_FILE") != nullptr || std::getenv("SSL_CERT_DIR") != nullptr) return;
  // A wheel's OpenSSL doesn't know where this system keeps them.
  for (const char* const file : {"/etc/ssl/certs/ca-certificates.crt",
                                 "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"}) {
    if (SSL_CTX_load_verify_file(get(), file) == 1) break;
  }
  ERR_clear_error();
}

const BIO_METHOD* TlsStream::bio_method() {
  static const BIO_METHOD* const shared = [] {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "teletensor");
    check_openssl(method != nullptr, "set up TLS");
    BIO_meth_set_read(method, [](BIO* bio, char* buffer, int capacity) {
      BIO_clear_retry_flags(bio);
      const int count = static_cast<TlsStream*>(BIO_get_data(bio))->receive(buffer, capacity);
      if (count < 0) BIO_set_retry_read(bio);
      return count;
    });
    BIO_meth_set_write(method, [](BIO* bio, const char* bytes, int count) {
      auto& stream = *static_cast<TlsStream*>(BIO_get_data(bio));
      std::copy_n(bytes, count, stream.make_room(count));
      stream.ciphertext_end_ += count;
      stream.secrets_->own_is_used |= !stream.secrets_->own.empty();
      return count;
    });
    BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }();
  return shared;
}

// The key log is OpenSSL's way to hand secrets over. A line is "LABEL CLIENT_RANDOM SECRET", in
// hex.
void TlsStream::note_secret(const SSL* ssl, const char* line) {
  const auto* const stream = static_cast<TlsStream*>(SSL_get_app_data(ssl));
  const std::string_view text = line;
  const bool is_servers = text.starts_with("SERVER_TRAFFIC_SECRET_0 ");
  if (stream == nullptr || (!is_servers && !text.starts_with("CLIENT_TRAFFIC_SECRET_0 "))) return;
  Secrets& secrets = *stream->secrets_;
  (is_servers == (SSL_is_server(ssl) == 1) ? secrets.own : secrets.peers) =
      from_hex(text.substr(text.rfind(' ') + 1)).value_or("");
}

TlsStream::TlsStream(kj::Own<Socket> socket, const TlsContext& context,
                     std::shared_ptr<Traffic> traffic)
    : socket_(kj::mv(socket)),
      traffic_(std::move(traffic)),
      ssl_(SSL_new(context.get()), SSL_free),
      secrets_(std::make_unique<Secrets>()) {
  BIO* const bio = ssl_ ? BIO_new(bio_method()) : nullptr;
  check_openssl(bio != nullptr, "set up TLS");
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  check_openssl(SSL_set_app_data(ssl_.get(), this) == 1, "set up TLS");
}

TlsStream::~TlsStream() noexcept(false) = default;

// Gives OpenSSL ciphertext: how many bytes, 0 at the end, or -1 to make it wait for the socket. It
// doesn't read ahead, so what follows the handshake stays here.
int TlsStream::receive(char* buffer, std::size_t capacity) {
  if (unread_.empty() && !refill()) return input_ended_ ? 0 : -1;
  const std::size_t count = std::min(capacity, unread_.size());
  std::copy_n(unread_.begin(), count, buffer);
  unread_ = unread_.subspan(count);
  return static_cast<int>(count);
}

// Adds to what is unread, which must be less than a record.
bool TlsStream::refill() {
  // One recv per turn of the loop. It spares a small message the recv that would find nothing, and
  // keeps a flood from starving timers and other connections.
  if (!std::exchange(may_receive_, false)) return false;
  const std::size_t kept = unread_.size();
  if (kept > 0) std::memmove(input_.data(), unread_.data(), kept);
  // The buffer grows with the traffic, so a connection that only shakes hands stays small.
  input_.resize(
      std::clamp<std::size_t>(traffic_->received_bytes, kMaxRecordBytes, kBytesPerSystemCall));
  unread_ = {input_.data(), kept};
  const ssize_t count = ::recv(socket_->number(), &input_[kept], input_.size() - kept, 0);
  if (count < 0 && would_block(errno)) return false;
  if (count > 0) {
    traffic_->received_bytes += count;
    received_bytes_ += count;
  }
  if (count > 0 && received_bytes_ <= input_limit_bytes_) {
    unread_ = {input_.data(), kept + count};
    return true;
  }
  input_ended_ = true;
  if (count != 0) input_errno_ = count < 0 ? errno : EMSGSIZE;
  return false;
}

kj::Exception TlsStream::failure() const {
  const std::string tls_error = take_openssl_error();
  if (input_errno_ != 0) return disconnected(describe_errno(input_errno_));
  return disconnected(input_ended_ ? "the connection was closed" : tls_error);
}

kj::Promise<void> TlsStream::connect(const std::string& server_name) {
  SSL_set_connect_state(ssl_.get());
  if (!server_name.empty() && SSL_set_tlsext_host_name(ssl_.get(), server_name.c_str()) != 1) {
    return failure();
  }
  return handshake();
}

kj::Promise<void> TlsStream::accept(std::string already_read) {
  SSL_set_accept_state(ssl_.get());
  input_ = std::move(already_read);
  unread_ = input_;
  return handshake();
}

kj::Promise<void> TlsStream::handshake() {
  ERR_clear_error();
  const int status = SSL_do_handshake(ssl_.get());
  if (status == 1) {
    try {
      take_over();
    } catch (const Error& error) {
      return disconnected(error.what());
    }
    return write_rest();
  }
  if (SSL_get_error(ssl_.get(), status) != SSL_ERROR_WANT_READ) {
    socket_->send(unsent());  // The alert that tells the peer why, if it fits.
    return failure();
  }
  return write_rest().then([this] { return socket_->readable(); }).then([this] {
    may_receive_ = true;
    return handshake();
  });
}

// From here on OpenSSL's connection is only asked about the peer's certificate. It sends no ticket,
// so it has used neither key. If it ever did, going on would repeat a nonce.
void TlsStream::take_over() {
  const SSL* const ssl = ssl_.get();
  if (secrets_->own_is_used || SSL_has_pending(ssl) != 0)
    throw Error(ErrorKind::kRuntime, "OpenSSL has gone past the end of its handshake");
  records_ = std::make_unique<TlsRecords>(SSL_get_current_cipher(ssl), SSL_is_server(ssl) == 0,
                                          secrets_->own, secrets_->peers);
  secrets_ = nullptr;
}

TlsRecords& TlsStream::records() const {
  if (!records_) throw Error(ErrorKind::kProtocol, "the TLS connection is broken");
  return *records_;
}

void TlsStream::request_peer_key() {
  SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, [](int, X509_STORE_CTX*) { return 1; });
}

std::string TlsStream::peer_pin() const {
  const X509* const certificate = SSL_get0_peer_certificate(ssl_.get());
  return certificate != nullptr ? pin_of(X509_get0_pubkey(certificate)) : "";
}

std::uint16_t TlsStream::own_port() const { return port_of(socket_->number(), ::getsockname); }
std::uint16_t TlsStream::peer_port() const { return port_of(socket_->number(), ::getpeername); }

// OpenSSL checks the chain even when it has been told to go on regardless.
std::optional<std::string> TlsStream::distrust(const std::string& host) const {
  X509* const certificate = SSL_get0_peer_certificate(ssl_.get());
  if (certificate == nullptr) return "it has none";
  if (const long verdict = SSL_get_verify_result(ssl_.get()); verdict != X509_V_OK)
    return X509_verify_cert_error_string(verdict);
  if (X509_check_ip_asc(certificate, host.c_str(), 0) == 1 ||
      X509_check_host(certificate, host.data(), host.size(), X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS,
                      nullptr) == 1)
    return std::nullopt;
  return "it is not for " + host;
}

kj::Promise<size_t> TlsStream::tryRead(void* buffer, size_t min_bytes, size_t max_bytes) {
  return read_rest(static_cast<char*>(buffer), 0, min_bytes, max_bytes);
}

// Goes through at most one record. Returns how many bytes that gave, or nothing if the rest of the
// record must first arrive.
std::optional<std::size_t> TlsStream::decrypt_some(std::span<char> into) {
  if (decrypted_.empty()) {
    if (unread_.size() < kRecordHeaderBytes) return std::nullopt;
    const std::size_t size = record_size({unread_.data(), unread_.size()});
    if (unread_.size() < size) return std::nullopt;
    const std::string_view data = records().open(unread_.first(size), into);
    unread_ = unread_.subspan(size);
    if (data.data() == into.data()) return data.size();
    decrypted_ = data;
  }
  const std::size_t count = decrypted_.copy(into.data(), into.size());
  decrypted_.remove_prefix(count);
  return count;
}

kj::Promise<size_t> TlsStream::read_rest(char* buffer, size_t done, size_t min_bytes,
                                         size_t max_bytes) try {
  while (done < min_bytes && !records().has_ended()) {
    if (const auto count = decrypt_some({buffer + done, max_bytes - done})) {
      done += *count;
    } else if (!refill()) {
      if (input_ended_) return failure();
      return socket_->readable().then([this, buffer, done, min_bytes, max_bytes] {
        may_receive_ = true;
        return read_rest(buffer, done, min_bytes, max_bytes);
      });
    }
  }
  return done;
} catch (const Error& error) {
  records_ = nullptr;
  return disconnected(error.what());
}

kj::Promise<void> TlsStream::write(const void* buffer, size_t size) {
  only_piece_ = kj::arrayPtr(static_cast<const kj::byte*>(buffer), size);
  return write(kj::arrayPtr(&only_piece_, 1));
}

kj::Promise<void> TlsStream::write(kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> pieces) {
  write_started_.raise();
  later_pieces_ = pieces;
  piece_ = {};
  return kj::evalNow([this] { return write_rest(); });
}

kj::Promise<void> TlsStream::write_rest() {
  for (;;) {
    if (unsent().empty()) {
      ciphertext_sent_ = ciphertext_end_ = 0;
      encrypt_some();
      if (unsent().empty()) return kj::READY_NOW;
    }
    const ssize_t count = socket_->send(unsent());
    if (count < 0 && !would_block(errno)) return disconnected(describe_errno(errno));
    if (count > 0) {
      ciphertext_sent_ += count;
      traffic_->sent_bytes += count;
    }
    if (!unsent().empty()) {
      return socket_->writable().then([this] { return write_rest(); });
    }
  }
}

// Encrypts about one system call's worth of the pieces being written.
void TlsStream::encrypt_some() {
  while (ciphertext_end_ < kBytesPerSystemCall) {
    if (piece_.empty()) {
      if (later_pieces_.size() == 0) break;
      piece_ = {later_pieces_.front().asChars().begin(), later_pieces_.front().size()};
      later_pieces_ = later_pieces_.slice(1, later_pieces_.size());
    }
    encrypt_next(piece_);
  }
  if (!record_.empty()) encrypt(record_);
  record_.clear();
}

// Takes as much from the front as fills a record.
void TlsStream::encrypt_next(std::string_view& plaintext) {
  const std::string_view part = plaintext.substr(0, kMaxContentBytes - record_.size());
  plaintext.remove_prefix(part.size());
  if (part.size() == kMaxContentBytes) {
    encrypt(part);
  } else if (record_.append(part).size() == kMaxContentBytes) {
    encrypt(record_);
    record_.clear();
  }
}

void TlsStream::queue(std::string_view plaintext) {
  while (!plaintext.empty()) encrypt_next(plaintext);
}

kj::Promise<void> TlsStream::flush() {
  return kj::evalNow([this] {
    encrypt_some();
    return write_rest();
  });
}

void TlsStream::encrypt(std::string_view plaintext) try {
  char* const room = make_room(plaintext.size() + TlsRecords::kMaxAddedBytes);
  ciphertext_end_ += records().seal(plaintext, room) - room;
} catch (const Error& error) {
  records_ = nullptr;
  kj::throwFatalException(disconnected(error.what()));
}

// After the ciphertext that is queued.
char* TlsStream::make_room(std::size_t size_bytes) {
  ciphertext_.resize(std::max(ciphertext_.size(), ciphertext_end_ + size_bytes));
  return &ciphertext_[ciphertext_end_];
}

std::string_view TlsStream::unsent() const {
  return std::string_view(ciphertext_).substr(ciphertext_sent_, ciphertext_end_ - ciphertext_sent_);
}

void TlsStream::shutdownWrite() {
  if (records_ && unsent().empty()) {
    std::array<char, TlsRecords::kMaxAddedBytes> end{};
    socket_->send({end.data(), records_->seal_end(end.data())});
  }
  ::shutdown(socket_->number(), SHUT_WR);
}

}  // namespace teletensor::net
