#include "client/connection/handshake.h"

#include "tests/cpp/expect_error.h"
#include "tests/cpp/test_server.h"

namespace teletensor::testing {
namespace {

// A client that takes the handshake's steps one at a time.
struct Caller {
  kj::Own<net::RpcConnection> dial(const std::string& server_name) {
    const net::Address address = loop.run(net::resolve(loop, server_link().endpoint)).front();
    auto stream =
        kj::heap<net::TlsStream>(loop.run(net::connect(loop, address)), net::TlsContext());
    loop.run(stream->connect(server_name));
    return kj::heap<net::RpcConnection>(kj::mv(stream), 1 << 20);
  }

  auto open(net::RpcConnection& gate, wire::VersionRange::Reader versions) {
    auto request = gate.bootstrap<wire::Gate>().openRequest();
    request.setVersions(versions);
    request.setToken(net::as_data(server_link().token));
    return loop.run(request.send().dropPipeline());
  }

  wire::VersionRange::Reader range(std::uint16_t oldest, std::uint16_t newest) {
    auto versions = message.initRoot<wire::VersionRange>();
    versions.setOldest(oldest);
    versions.setNewest(newest);
    return versions;
  }

  net::EventLoop loop;
  capnp::MallocMessageBuilder message;
};

}  // namespace

TEST(Handshake, AVersionMismatchSaysWhichSideToUpgrade) {
  Caller caller;
  for (const auto& [version, side] : {std::pair(0, "on this machine"), {900, "on the server"}}) {
    const auto ours = caller.range(version, version);
    const auto response = caller.open(*caller.dial(""), ours);
    EXPECT_TRUE(response.getAdmission().isNoCommonVersion());
    expect_error(ErrorKind::kVersion, side, [&] {
      client::check_versions(ours, response.getAdmission().getVersions(), server_link().endpoint);
    });
  }
}

TEST(Handshake, OverlappingRangesAreAdmittedOnce) {
  Caller caller;
  auto gate = caller.dial("");
  EXPECT_TRUE(caller.open(*gate, caller.range(0, 900)).getAdmission().isTicket());
  EXPECT_THROW(caller.open(*gate, wire::VERSIONS), kj::Exception);
}

TEST(Handshake, ASessionsNameWithoutItsSecretGivesNothing) {
  Caller caller;
  const auto response = caller.open(*caller.dial(""), wire::VERSIONS);
  const auto ticket = response.getAdmission().getTicket();
  const auto attach = [&](capnp::Data::Reader secret) {
    auto worker = caller.dial(ticket.getServerName());
    EXPECT_EQ(worker->stream().peer_pin(), net::as_view(ticket.getPin()));
    EXPECT_NE(worker->stream().peer_pin(), server_link().pin);
    auto request = worker->bootstrap<wire::Entrance>().attachRequest();
    request.setSecret(secret);
    return caller.loop.run(request.send().dropPipeline()).getDevices().size();
  };
  EXPECT_THROW(attach({}), kj::Exception);
  EXPECT_THROW(attach(net::as_data(std::string(32, 'x'))), kj::Exception);
  EXPECT_EQ(attach(ticket.getSecret()), 1U);
}

}  // namespace teletensor::testing
