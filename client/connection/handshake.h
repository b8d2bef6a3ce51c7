// From a link to an attached session, as the head of the schema describes it, or to a roster. Each
// way of failing has its own error, and none holds the token.
#pragma once

#include "client/connection/connection.h"
#include "schema/teletensor.capnp.h"
#include "shared/collective/roster.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::client {

struct Attached {
  kj::Own<net::RpcConnection> rpc;
  wire::Session::Client session;
  Welcome welcome;
};

// Runs the loop until it is done, or until `cancelled` resolves.
Attached attach(net::EventLoop& loop, const net::Link& link, wire::Listener::Client listener,
                const std::shared_ptr<net::Traffic>& traffic, kj::Promise<void> cancelled,
                wire::Entrance::Backend backend);

// Runs the loop until the whole group has come to the rendezvous that the config names, or until
// `cancelled` resolves.
collective::Roster meet(net::EventLoop& loop, const std::string& group,
                        const collective::Entry& entry, const collective::CollectiveConfig& config,
                        std::chrono::milliseconds timeout, kj::Promise<void> cancelled);

// Throws unless the ranges share a version, saying which side to upgrade.
void check_versions(wire::VersionRange::Reader client, wire::VersionRange::Reader server,
                    const net::Endpoint& endpoint);

}  // namespace teletensor::client
