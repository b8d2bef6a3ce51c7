#include "shared/net/link.h"

#include "tests/cpp/expect_error.h"

namespace teletensor::testing {
namespace {

constexpr std::string_view kToken = "00112233445566778899aabbccddeeff";

std::string link_to(std::string_view address) {
  return concat("teletensor://", kToken, "@", address, "#", std::string(64, 'e'));
}

}  // namespace

TEST(Link, SurvivesARoundTrip) {
  for (const char* address : {"gpu.example:7447", "127.0.0.1:1", "[::1]:9", "[fe80::1%eth0]:9"}) {
    EXPECT_EQ(net::Link::parse(link_to(address)).reveal(), link_to(address));
  }
}

TEST(Link, ToleratesWrappingASlashAndAMissingPort) {
  const net::Link clean = net::Link::parse(link_to("gpu:7447"));
  EXPECT_EQ(net::Link::parse(link_to("GPU/")), clean);
  EXPECT_EQ(net::Link::parse(link_to("gpu:7447").insert(70, "\r\n  ")), clean);
}

TEST(Link, EachFaultIsNamedWithoutTheToken) {
  const std::string good = link_to("gpu:1");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {" ", "empty"},
      {good.substr(13), "does not start"},
      {concat("teletensor://", kToken), "no token"},
      {good.substr(0, good.find('#')), "no pin"},
      {good.substr(0, good.size() - 1), "pin has 63"},
      {std::string(good).replace(13, 1, "x"), "token has a character"},
      {link_to(""), "host is missing"},
      {link_to("a/b"), "not a name"},
      {link_to("::1:7447"), "brackets"},
      {link_to("[gpu]:1"), "not an IPv6"},
      {link_to("gpu:65536"), "port"},
      {link_to("gpu:0"), "port is 0"},
  };
  for (const auto& [text, cause] : cases) {
    const std::string message =
        expect_error(ErrorKind::kBadLink, cause, [&] { net::Link::parse(text); });
    EXPECT_EQ(message.find(kToken.substr(4)), std::string::npos);
  }
}

}  // namespace teletensor::testing
