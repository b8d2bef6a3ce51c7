// From a link to an attached session, as the head of the schema describes it. Each way of failing
// has its own error, and none holds the token.
#pragma once

#include "schema/teletensor.capnp.h"
#include "shared/backends/backend.h"
#include "shared/net/link.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::client {

struct Attached {
  kj::Own<net::RpcConnection> rpc;
  wire::Session::Client session;
  std::vector<DeviceName> devices;
};

// Runs the loop until it is done, or until `cancelled` resolves.
Attached attach(net::EventLoop& loop, const net::Link& link, wire::Listener::Client listener,
                const std::shared_ptr<net::Traffic>& traffic, kj::Promise<void> cancelled,
                wire::Entrance::Backend backend);

// Throws unless the ranges share a version, saying which side to upgrade.
void check_versions(wire::VersionRange::Reader client, wire::VersionRange::Reader server,
                    const net::Endpoint& endpoint);

}  // namespace teletensor::client
