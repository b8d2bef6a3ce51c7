#include "server/supervisor/listener.h"

#include <netinet/in.h>
#include <spdlog/spdlog.h>

#include <array>
#include <span>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

struct Acceptor {
  kj::Promise<void> next() {
    return socket.readable().then([this] {
      net::Address peer{.length = sizeof(sockaddr_storage)};
      Descriptor accepted(
          accept4(socket.number(), peer.get(), &peer.length, SOCK_CLOEXEC | SOCK_NONBLOCK));
      try {
        if (accepted) {
          serve(std::move(accepted), peer);
        } else if (!net::would_block(errno) && errno != ECONNABORTED) {
          throw Error(ErrorKind::kRuntime, describe_errno(errno));
        }
      } catch (const Error& error) {
        spdlog::warn("can't accept a connection: {}", error.what());
        return loop.after(200ms).then([this] { return next(); });
      }
      return next();
    });
  }

  net::EventLoop& loop;
  net::Socket socket;
  std::function<void(Descriptor, const net::Address&)> serve;
};

std::string remedy_for(int error, std::string_view flag) {
  if (error == EADDRINUSE)
    return concat("stop the program that has that port, or pick another with ", flag);
  if (error == EACCES) return concat("pick a port above 1023 with ", flag);
  return concat("give ", flag, " one of this machine's own addresses, or 0.0.0.0 for all of them");
}

}  // namespace

Listening listen_on(net::EventLoop& loop, const net::Endpoint& endpoint, std::string_view flag) {
  net::Address address;
  try {
    address = loop.run(loop.within(4s, net::resolve(loop, endpoint))).front();
  } catch (const kj::Exception& error) {
    throw Error(ErrorKind::kValue, "can't listen on ", endpoint, ": ",
                error.getDescription().cStr(), "; ", remedy_for(0, flag));
  }
  Descriptor socket = net::open_tcp_socket(address);
  const int on = 1;
  const int off = 0;
  if (socket) {
    setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);  // [::] takes IPv4 too.
  }
  if (!socket || bind(socket.get(), address.get(), address.length) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0 ||
      getsockname(socket.get(), address.get(), &address.length) != 0) {
    const int error = errno;
    throw Error(ErrorKind::kRuntime, "can't listen on ", endpoint, ": ", describe_errno(error),
                "; ", remedy_for(error, flag));
  }
  return {std::move(socket), address.endpoint()};
}

kj::Promise<void> accept_each(net::EventLoop& loop, Descriptor listener,
                              std::function<void(Descriptor, const net::Address&)> serve) {
  std::unique_ptr<Acceptor> acceptor(
      new Acceptor{loop, net::Socket(loop, std::move(listener)), std::move(serve)});
  kj::Promise<void> accepting = acceptor->next();
  return accepting.attach(std::move(acceptor));
}

std::string reachable_host() {
  uv_interface_address_t* first = nullptr;
  int count = 0;
  std::array<char, UV_MAXHOSTNAMESIZE> host{};
  if (uv_interface_addresses(&first, &count) == 0) {
    for (const uv_interface_address_t& interface : std::span(first, count)) {
      const std::string_view name = interface.name;
      const bool bridge =
          name.starts_with("docker") || name.starts_with("br-") || name.starts_with("virbr");
      if (interface.is_internal == 0 && !bridge &&
          interface.address.address4.sin_family == AF_INET) {
        uv_ip4_name(&interface.address.address4, host.data(), host.size());
        break;
      }
    }
    uv_free_interface_addresses(first, count);
  }
  return host.front() != '\0' ? host.data() : net::host_name();
}

}  // namespace teletensor::server
