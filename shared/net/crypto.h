// These make and check keys, pins and secrets, with OpenSSL. Byte strings are std::string.
#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>
#include <string_view>

namespace teletensor::net {

std::string random_bytes(std::size_t count);
std::string sha256(std::string_view bytes);

// Takes the same time wherever the two differ.
bool secrets_equal(std::string_view left, std::string_view right);

// The SHA-256 of a key's public half.
std::string pin_of(const EVP_PKEY* key);

// Empties this thread's OpenSSL error queue, and describes its first entry.
std::string take_openssl_error();

// Throws if an OpenSSL call failed.
void check_openssl(bool succeeded, const char* what);

class PrivateKey {
 public:
  static PrivateKey generate();
  static PrivateKey from_pem(std::string_view pem);

  std::string to_pem() const;
  std::string pin() const { return pin_of(get()); }
  EVP_PKEY* get() const { return key_.get(); }

 private:
  explicit PrivateKey(EVP_PKEY* key);

  std::shared_ptr<EVP_PKEY> key_;
};

}  // namespace teletensor::net
