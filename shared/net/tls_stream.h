// A TlsStream is TLS 1.3 over a Socket, as the byte stream that Cap'n Proto's RPC runs on. OpenSSL
// does the handshake, and TlsRecords takes over from there. Unlike kj-tls it moves many records per
// system call, packs small pieces into one record, and copies no large piece on its way to or from
// the cipher. Used on its loop's thread only.
#pragma once

#include <kj/async-io.h>
#include <openssl/bio.h>
#include <openssl/types.h>

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "shared/net/crypto.h"
#include "shared/net/socket.h"

namespace teletensor::net {

class TlsRecords;

class TlsContext {
 public:
  // For clients. It accepts any key: the caller must compare TlsStream::peer_pin before it sends.
  TlsContext();
  // For an end that presents the key, in a certificate that it signs itself.
  explicit TlsContext(const PrivateKey& key);
  // For one that presents a chain of certificates. Both are PEM files.
  TlsContext(const std::string& chain_path, const std::string& key_path);

  // Loads this system's authorities, for TlsStream::distrust.
  void trust_authorities() const;

  SSL_CTX* get() const { return context_.get(); }

 private:
  std::shared_ptr<SSL_CTX> context_;
};

// Bytes on the socket, TLS framing included. Any thread may read them.
struct Traffic {
  std::atomic<std::uint64_t> sent_bytes = 0;
  std::atomic<std::uint64_t> received_bytes = 0;
};

class TlsStream final : public kj::AsyncIoStream {
 public:
  TlsStream(kj::Own<Socket> socket, const TlsContext& context,
            std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>());
  ~TlsStream() noexcept(false);

  // The handshakes. `server_name` may be empty. `already_read` was taken from the socket earlier.
  kj::Promise<void> connect(const std::string& server_name);
  kj::Promise<void> accept(std::string already_read);

  // Call before `accept`. The caller must then compare `peer_pin`, which is empty if none came.
  void request_peer_key();

  std::string peer_pin() const;
  // Why the peer's certificate doesn't prove that it is that host, if it doesn't.
  std::optional<std::string> distrust(const std::string& host) const;
  const Traffic& traffic() const { return *traffic_; }
  // The TCP ports of this end and of the other, or 0 for another kind of socket.
  std::uint16_t own_port() const;
  std::uint16_t peer_port() const;
  // On this connection alone.
  std::uint64_t received_bytes() const { return received_bytes_; }

  kj::Promise<void> write_started() { return write_started_.next(); }

  // In place of `write`: encrypts the bytes now, so that the caller can reuse them. `flush` sends
  // all that is queued before it resolves, and only one may be under way.
  void queue(std::string_view plaintext);
  kj::Promise<void> flush();
  std::size_t queued_bytes() const { return ciphertext_end_ + record_.size(); }

  // Breaks the connection once the peer has sent this much in all.
  void limit_input(std::uint64_t total_bytes) { input_limit_bytes_ = total_bytes; }

  kj::Promise<size_t> tryRead(void* buffer, size_t min_bytes, size_t max_bytes) override;
  kj::Promise<void> write(const void* buffer, size_t size) override;
  kj::Promise<void> write(kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> pieces) override;
  kj::Promise<void> whenWriteDisconnected() override { return kj::NEVER_DONE; }
  void shutdownWrite() override;

 private:
  friend class TlsContext;
  struct Secrets;

  static const BIO_METHOD* bio_method();
  static void note_secret(const SSL* ssl, const char* line);
  int receive(char* buffer, std::size_t capacity);
  bool refill();

  kj::Promise<void> handshake();
  void take_over();
  TlsRecords& records() const;
  std::optional<std::size_t> decrypt_some(std::span<char> into);
  kj::Promise<size_t> read_rest(char* buffer, size_t done, size_t min_bytes, size_t max_bytes);
  kj::Promise<void> write_rest();
  void encrypt_some();
  void encrypt_next(std::string_view& plaintext);
  void encrypt(std::string_view plaintext);
  char* make_room(std::size_t size_bytes);
  std::string_view unsent() const;
  kj::Exception failure() const;

  kj::Own<Socket> socket_;
  std::shared_ptr<Traffic> traffic_;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
  std::unique_ptr<Secrets> secrets_;     // Until the handshake is done.
  std::unique_ptr<TlsRecords> records_;  // From then on, until the peer breaks the rules.

  std::string input_;
  std::span<char> unread_;      // The part of it that has not been decrypted.
  std::string_view decrypted_;  // Data in it that the last read had no room for.
  std::uint64_t received_bytes_ = 0;
  std::uint64_t input_limit_bytes_ = std::numeric_limits<std::uint64_t>::max();
  bool may_receive_ = true;  // False once the loop should have a turn before the next recv.
  bool input_ended_ = false;
  int input_errno_ = 0;

  AsyncSignal write_started_;
  kj::ArrayPtr<const kj::byte> only_piece_;
  kj::ArrayPtr<const kj::ArrayPtr<const kj::byte>> later_pieces_;
  std::string_view piece_;  // What is left of the piece being written.
  std::string record_;      // Small pieces, gathered into one record.
  std::string ciphertext_;  // It never shrinks, since growing again would first fill it with zeros.
  std::size_t ciphertext_sent_ = 0;
  std::size_t ciphertext_end_ = 0;
};

}  // namespace teletensor::net
