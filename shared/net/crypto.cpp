#include "shared/net/crypto.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509.h>

#include "shared/base/error.h"

namespace teletensor::net {
namespace {

using OwnBio = std::unique_ptr<BIO, decltype(&BIO_free)>;

unsigned char* writable(std::string& bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

}  // namespace

std::string take_openssl_error() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown TLS error";
}

void check_openssl(bool succeeded, const char* what) {
  if (!succeeded) throw Error(ErrorKind::kRuntime, "can't ", what, ": ", take_openssl_error());
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  check_openssl(RAND_bytes(writable(bytes), static_cast<int>(count)) == 1, "draw random bytes");
  return bytes;
}

std::string sha256(std::string_view bytes) {
  std::string digest(32, '\0');
  check_openssl(
      EVP_Digest(bytes.data(), bytes.size(), writable(digest), nullptr, EVP_sha256(), nullptr) == 1,
      "hash");
  return digest;
}

bool secrets_equal(std::string_view left, std::string_view right) {
  return left.size() == right.size() && CRYPTO_memcmp(left.data(), right.data(), left.size()) == 0;
}

std::string pin_of(const EVP_PKEY* key) {
  const int size = i2d_PUBKEY(key, nullptr);
  check_openssl(size > 0, "encode a public key");
  std::string der(size, '\0');
  unsigned char* out = writable(der);
  i2d_PUBKEY(key, &out);
  return sha256(der);
}

PrivateKey::PrivateKey(EVP_PKEY* key) : key_(key, EVP_PKEY_free) {}

PrivateKey PrivateKey::generate() {
  EVP_PKEY* key = EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519");
  check_openssl(key != nullptr, "make a key");
  return PrivateKey(key);
}

PrivateKey PrivateKey::from_pem(std::string_view pem) {
  const OwnBio bio(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  EVP_PKEY* key = PEM_read_bio_PrivateKey(bio.get(), nullptr, no_passphrase, nullptr);
  check_openssl(key != nullptr, "read a private key");
  return PrivateKey(key);
}

std::string PrivateKey::to_pem() const {
  const OwnBio bio(BIO_new(BIO_s_mem()), BIO_free);
  check_openssl(
      PEM_write_bio_PrivateKey(bio.get(), get(), nullptr, nullptr, 0, nullptr, nullptr) == 1,
      "write a private key");
  char* data = nullptr;
  const auto size = static_cast<std::size_t>(BIO_get_mem_data(bio.get(), &data));
  return {data, size};
}

}  // namespace teletensor::net
