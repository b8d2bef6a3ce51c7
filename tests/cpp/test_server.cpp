#include "tests/cpp/test_server.h"

#include "teletensor/local_server.h"

namespace teletensor::testing {

const net::Link& server_link() {
  static const LocalServer kServer({.flags = {"--memory=64MiB"}});
  static const net::Link kLink = net::Link::parse(kServer.link());
  return kLink;
}

}  // namespace teletensor::testing
