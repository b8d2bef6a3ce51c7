#include "shared/net/client_hello.h"

#include <gtest/gtest.h>
#include <openssl/ssl.h>

#include "shared/net/tls_stream.h"

namespace teletensor::testing {
namespace {

std::string openssl_hello(const char* server_name) {
  const net::TlsContext context;
  const std::unique_ptr<SSL, decltype(&SSL_free)> ssl(SSL_new(context.get()), SSL_free);
  BIO* const out = BIO_new(BIO_s_mem());
  SSL_set_bio(ssl.get(), BIO_new(BIO_s_mem()), out);
  SSL_set_tlsext_host_name(ssl.get(), server_name);
  SSL_connect(ssl.get());
  char* data = nullptr;
  const auto size = static_cast<std::size_t>(BIO_get_mem_data(out, &data));
  return {data, size};
}

}  // namespace

TEST(ClientHello, GivesTheNameThatOpenSslWrote) {
  EXPECT_EQ(net::server_name_in(openssl_hello("abc.teletensor.invalid")), "abc.teletensor.invalid");
  EXPECT_EQ(net::server_name_in(openssl_hello(nullptr)), "");
}

TEST(ClientHello, APartAsksForTheRestAndNamesNobody) {
  const std::string hello = openssl_hello("abc");
  EXPECT_EQ(net::missing_hello_bytes(hello), 0U);
  for (std::size_t length = 0; length < hello.size(); ++length) {
    const std::string part = hello.substr(0, length);
    EXPECT_EQ(length + net::missing_hello_bytes(part), length < 5 ? 5 : hello.size());
    EXPECT_EQ(net::server_name_in(part), "");
  }
}

}  // namespace teletensor::testing
