// The Gate decides what happens to a connection that reaches the server's port. One that names a
// session is handed to that session's worker. Any other is served the schema's `Gate`.
#pragma once

#include <list>

#include "server/cluster/rendezvous.h"
#include "server/supervisor/certificate.h"
#include "server/supervisor/sessions.h"
#include "shared/net/tls_stream.h"

namespace teletensor::server {

class Gate {
 public:
  Gate(net::EventLoop& loop, const StateFolder& state, Sessions& sessions,
       const CertificateFiles& certificate);

  void accept(Descriptor socket, const net::Endpoint& peer);

 private:
  struct PendingConnection;
  class Server;

  kj::Promise<void> read_hello(PendingConnection& connection);
  kj::Promise<void> route(PendingConnection& connection);

  net::EventLoop& loop_;
  const StateFolder& state_;
  Sessions& sessions_;
  net::PrivateKey key_;
  net::TlsContext tls_{key_};
  std::optional<Certificate> certificate_;
  Rendezvous rendezvous_{loop_};
  // The visits that have not shown a good token, oldest first.
  std::list<PendingConnection*> pending_;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
