#include "shared/net/traffic_key.h"

#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/kdf.h>

#include <algorithm>

#include "shared/base/error.h"
#include "shared/net/crypto.h"

namespace teletensor::net {
namespace {

constexpr std::size_t kTagBytes = 16;

unsigned char* raw(char* bytes) { return reinterpret_cast<unsigned char*>(bytes); }

OSSL_PARAM input(const char* name, const void* bytes, std::size_t size_bytes) {
  return OSSL_PARAM_construct_octet_string(name, const_cast<void*>(bytes), size_bytes);
}

}  // namespace

// All of our ciphers add the same, and padding counts towards the most content.
std::size_t record_size(std::string_view bytes) {
  const auto byte = [&](std::size_t i) -> std::size_t { return std::uint8_t(bytes[i]); };
  const std::size_t size = kRecordHeaderBytes + (byte(3) << 8) + byte(4);
  if (RecordType(byte(0)) != RecordType::kData || size < kRecordOverheadBytes ||
      size > kMaxRecordBytes)
    throw Error(ErrorKind::kProtocol, "a TLS record has a bad header");
  return size;
}

TrafficKey::TrafficKey(const SSL_CIPHER* suite, std::string_view secret)
    : cipher_(EVP_get_cipherbynid(SSL_CIPHER_get_cipher_nid(suite))),
      digest_(SSL_CIPHER_get_handshake_digest(suite)),
      context_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free),
      secret_bytes_(secret.size()) {
  check_openssl(cipher_ != nullptr && digest_ != nullptr && context_ != nullptr &&
                    std::ssize(secret) == EVP_MD_get_size(digest_) &&
                    std::ssize(iv_) == EVP_CIPHER_get_iv_length(cipher_),
                "set up TLS keys");
  std::ranges::copy(secret, secret_.begin());
  derive();
}

TrafficKey::~TrafficKey() { OPENSSL_cleanse(secret_.data(), secret_.size()); }

// HKDF-Expand-Label of the secret, with no context.
void TrafficKey::expand(std::string_view label, std::span<unsigned char> into) const {
  constexpr std::string_view kPrefix = "tls13 ";
  int mode = EVP_KDF_HKDF_MODE_EXPAND_ONLY;
  const std::array parameters = {
      OSSL_PARAM_construct_int(OSSL_KDF_PARAM_MODE, &mode),
      OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST,
                                       const_cast<char*>(EVP_MD_get0_name(digest_)), 0),
      input(OSSL_KDF_PARAM_KEY, secret_.data(), secret_bytes_),
      input(OSSL_KDF_PARAM_PREFIX, kPrefix.data(), kPrefix.size()),
      input(OSSL_KDF_PARAM_LABEL, label.data(), label.size()),
      OSSL_PARAM_construct_end()};
  const std::unique_ptr<EVP_KDF, decltype(&EVP_KDF_free)> function(
      EVP_KDF_fetch(nullptr, OSSL_KDF_NAME_TLS1_3_KDF, nullptr), EVP_KDF_free);
  const std::unique_ptr<EVP_KDF_CTX, decltype(&EVP_KDF_CTX_free)> context(
      EVP_KDF_CTX_new(function.get()), EVP_KDF_CTX_free);
  check_openssl(context != nullptr &&
                    EVP_KDF_derive(context.get(), into.data(), into.size(), parameters.data()) == 1,
                "derive a TLS key");
}

void TrafficKey::derive() {
  std::array<unsigned char, EVP_MAX_KEY_LENGTH> key{};
  expand("iv", iv_);
  expand("key", std::span(key).first(EVP_CIPHER_get_key_length(cipher_)));
  const int status = EVP_CipherInit_ex(context_.get(), cipher_, nullptr, key.data(), nullptr, 1);
  OPENSSL_cleanse(key.data(), key.size());
  check_openssl(status == 1, "set up TLS keys");
  records_ = 0;
}

void TrafficKey::update() {
  decltype(secret_) next{};
  expand("traffic upd", std::span(next).first(secret_bytes_));
  secret_ = next;
  OPENSSL_cleanse(next.data(), next.size());
  derive();
}

// The record is counted before anything can fail, so no nonce ever comes again.
void TrafficKey::begin_record(const char* header, bool seals) {
  const std::uint64_t number = records_++;
  decltype(iv_) nonce = iv_;
  for (std::size_t i = 0; i < sizeof number; ++i)
    nonce[nonce.size() - 1 - i] ^= static_cast<unsigned char>(number >> (8 * i));
  check_openssl(
      EVP_CipherInit_ex(context_.get(), nullptr, nullptr, nullptr, nonce.data(), int(seals)) == 1,
      "start a TLS record");
  transform({header, kRecordHeaderBytes}, nullptr);
}

// Bytes that go nowhere are only authenticated.
void TrafficKey::transform(std::span<const char> from, char* to) {
  if (from.empty()) return;
  const auto* const bytes = reinterpret_cast<const unsigned char*>(from.data());
  int count = 0;
  check_openssl(EVP_CipherUpdate(context_.get(), raw(to), &count, bytes, int(from.size())) == 1,
                "run the TLS cipher");
}

char* TrafficKey::seal(Content content, char* record) {
  const std::size_t size = content.bytes.size();
  const std::size_t length = size + kRecordOverheadBytes - kRecordHeaderBytes;
  // Every protected record calls itself data of TLS 1.2.
  const std::array<char, kRecordHeaderBytes> header = {char(RecordType::kData), 3, 3,
                                                       char(length >> 8), char(length)};
  char* const body = std::ranges::copy(header, record).out;
  char* const tag = body + size + 1;
  begin_record(record, /*seals=*/true);
  transform(content.bytes, body);
  body[size] = char(content.type);
  transform({body + size, 1}, body + size);
  int count = 0;
  check_openssl(EVP_CipherFinal_ex(context_.get(), raw(tag), &count) == 1 &&
                    EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, kTagBytes, tag) == 1,
                "seal a TLS record");
  return tag + kTagBytes;
}

TrafficKey::Content TrafficKey::open(std::span<char> record, std::span<char> into) {
  std::size_t size = record.size() - kRecordOverheadBytes;
  char* const body = record.data() + kRecordHeaderBytes;
  char* const tag = body + size + 1;
  char* const content = size <= into.size() ? into.data() : body;
  begin_record(record.data(), /*seals=*/false);
  transform({body, size}, content);
  char type = 0;
  transform({body + size, 1}, &type);
  int count = 0;
  if (EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, kTagBytes, tag) != 1 ||
      EVP_CipherFinal_ex(context_.get(), raw(tag), &count) != 1) {
    std::fill_n(content, size, 0);
    ERR_clear_error();
    throw Error(ErrorKind::kProtocol, "a TLS record was damaged on its way");
  }
  // Zeros after the type are padding.
  while (type == 0 && size > 0) type = content[--size];
  return {RecordType(type), {content, size}};
}

}  // namespace teletensor::net
