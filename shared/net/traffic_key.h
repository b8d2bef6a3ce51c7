// A TrafficKey protects the records that go one way on a TLS 1.3 connection (RFC 8446, sections 5.2
// to 5.4 and 7.2 to 7.3). The cipher and the key derivation are OpenSSL's. It counts the records,
// so it can't be copied: two copies would use a nonce twice.
#pragma once

#include <openssl/ssl.h>

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace teletensor::net {

enum class RecordType : std::uint8_t { kAlert = 21, kHandshake = 22, kData = 23 };

inline constexpr std::size_t kRecordHeaderBytes = 5;
// The header, the content's type and the tag.
inline constexpr std::size_t kRecordOverheadBytes = kRecordHeaderBytes + 1 + 16;
inline constexpr std::size_t kMaxContentBytes = 16384;
inline constexpr std::size_t kMaxRecordBytes = kMaxContentBytes + kRecordOverheadBytes;

// The size of the record that the bytes start with, which must include its header. It throws if no
// protected record has such a header.
std::size_t record_size(std::string_view bytes);

class TrafficKey {
 public:
  struct Content {
    RecordType type;
    std::string_view bytes;
  };

  TrafficKey(const SSL_CIPHER* suite, std::string_view secret);
  ~TrafficKey();

  // Writes the next record, which is kRecordOverheadBytes longer than its content, and returns its
  // end.
  char* seal(Content content, char* record);
  // Decrypts the next record to the start of `into` if it fits, and else where it lies. It throws
  // unless the record is authentic, and then leaves nothing of it there.
  Content open(std::span<char> record, std::span<char> into);

  // Moves on to the next key.
  void update();
  // How many the present key has protected.
  std::uint64_t records() const { return records_; }

 private:
  void expand(std::string_view label, std::span<unsigned char> into) const;
  void derive();
  void begin_record(const char* header, bool seals);
  void transform(std::span<const char> from, char* to);

  const EVP_CIPHER* cipher_;
  const EVP_MD* digest_;
  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context_;
  std::array<unsigned char, EVP_MAX_MD_SIZE> secret_{};
  std::size_t secret_bytes_;
  std::array<unsigned char, 12> iv_{};
  std::uint64_t records_ = 0;
};

}  // namespace teletensor::net
