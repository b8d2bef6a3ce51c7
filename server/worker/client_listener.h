// This accepts the connections that are routed to a worker, which anyone who saw the session's name
// can arrange. One of them at a time is the client's.
#pragma once

#include <functional>
#include <list>
#include <optional>

#include "shared/net/rpc_connection.h"

namespace teletensor::server {

class ClientListener {
 public:
  struct Connection {
    std::optional<net::RpcConnection> rpc;
    net::AsyncSignal dismissed;
  };

  // `entrance` makes a connection's bootstrap capability. `on_loss` is called just before the
  // client's connection is destroyed, unless another has taken its place.
  ClientListener(
      net::EventLoop& loop, const net::PrivateKey& key,
      std::function<capnp::Capability::Client(const std::weak_ptr<Connection>&)> entrance,
      std::function<void()> on_loss);

  void accept(Descriptor socket, std::string already_read);
  // Makes it the client, and closes the one before it.
  void admit(Connection& connection);

  // Of all its connections.
  const net::Traffic& traffic() const { return *traffic_; }

 private:
  net::EventLoop& loop_;
  net::TlsContext tls_;
  std::function<capnp::Capability::Client(const std::weak_ptr<Connection>&)> entrance_;
  std::function<void()> on_loss_;
  std::shared_ptr<net::Traffic> traffic_ = std::make_shared<net::Traffic>();
  std::list<Connection*> pending_;  // Oldest first.
  Connection* client_ = nullptr;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
