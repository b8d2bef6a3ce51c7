// These open the server's listening sockets, and find the address at which others can reach it.
#pragma once

#include <functional>

#include "shared/net/socket.h"

namespace teletensor::server {

struct Listening {
  Descriptor socket;
  net::Endpoint endpoint;  // With the port that was picked, if 0 was asked for.
};

Listening listen_on(net::EventLoop& loop, const net::Endpoint& endpoint, std::string_view flag);

// Never resolves.
kj::Promise<void> accept_each(net::EventLoop& loop, Descriptor listener,
                              std::function<void(Descriptor, const net::Address&)> serve);

// For a server that listens on every interface: this machine's likeliest address, or else its name.
std::string reachable_host();

}  // namespace teletensor::server
