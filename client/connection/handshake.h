// A handshake leads from a link to an attached session, as the head of the schema describes it, or
// to a roster. Each way of failing has its own error, and none holds the token.
#pragma once

#include "client/connection/connection.h"
#include "schema/teletensor.capnp.h"
#include "shared/collective/roster.h"
#include "shared/net/device_load.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::client {

// What it takes to come back to a session.
struct Pass {
  std::string server_name;
  std::string secret;
  std::string worker_pin;
  std::string server_pin;
  // How long connections may be refused before that means that the server has stopped. Until then
  // it may be a tunnel, a relay or a firewall that is being restarted.
  std::chrono::seconds patience{};
  bool may_be_parked = false;
};

// Nothing listens at the server's address.
struct Refused : Error {
  using Error::Error;
};

// The session is on the server's disk. The message, unless it is empty, says why it can't be woken.
struct Parked : Error {
  using Error::Error;
};

struct Attached {
  kj::Own<net::RpcConnection> rpc;
  wire::Session::Client session;
  Welcome welcome;
  Pass pass;
  std::string cache_index;
  std::vector<std::uint64_t> ceilings;
};

template <class T>
T await(net::EventLoop& loop, kj::Promise<T> promise, std::chrono::milliseconds limit,
        kj::Promise<void> cancelled) {
  return loop.run(
      loop.within(limit, kj::mv(promise)).exclusiveJoin(cancelled.then([]() -> kj::Promise<T> {
        return net::disconnected("cancelled");
      })));
}

// Runs the loop until it is done, or until `cancelled` resolves.
Attached attach(net::EventLoop& loop, const net::Link& link, wire::Listener::Client listener,
                const std::shared_ptr<net::Traffic>& traffic, kj::Promise<void> cancelled,
                wire::Entrance::Backend backend, const Progress& progress = {});

// A new connection to the session's worker. An error of kind kSessionEnded says why there will be
// none. After any other it is worth trying again. The wish is for a session that is parked.
kj::Own<net::RpcConnection> redial(net::EventLoop& loop, const net::Link& link, const Pass& pass,
                                   const std::shared_ptr<net::Traffic>& traffic,
                                   kj::Promise<void> cancelled, wire::Gate::Wish wish);

struct SessionSummary {
  std::string id;
  std::string address;
  std::chrono::seconds age;
  std::uint64_t memory_bytes;
  std::string state;
  std::string progress;
  std::uint64_t ops;
  std::uint64_t sent_bytes;  // By the server.
  std::uint64_t received_bytes;
};

struct Overview {
  std::vector<net::DeviceLoad> devices;
  std::vector<SessionSummary> sessions;
  std::uint64_t quota_bytes = 0;  // 0 for none.
  std::chrono::steady_clock::time_point taken_at;
};

// The devices that the link's user may use, and that user's sessions.
Overview overview_of(const net::Link& link);

// The sessions of the link's user, after ending the one with that id, or "all", or with "" none.
std::vector<SessionSummary> own_sessions(const net::Link& link, const std::string& end);

// Runs the loop until the whole group has come to the rendezvous that the config names, or until
// `cancelled` resolves.
collective::Roster meet(net::EventLoop& loop, const std::string& group,
                        const collective::Entry& entry, const collective::CollectiveConfig& config,
                        std::chrono::milliseconds timeout, kj::Promise<void> cancelled);

// Throws unless the ranges share a version, saying which side to upgrade.
void check_versions(wire::VersionRange::Reader client, wire::VersionRange::Reader server,
                    const net::Endpoint& endpoint);

}  // namespace teletensor::client
