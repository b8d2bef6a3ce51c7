#include "shared/net/socket.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <future>
#include <thread>

#include "shared/base/error.h"

namespace teletensor::net {
namespace {

using namespace std::chrono_literals;

#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_NOSIGNAL;
#else
constexpr int kSendFlags = 0;
#endif

struct Lookup {
  int status = 0;
  std::vector<Address> addresses;
};

Lookup look_up(const Endpoint& endpoint) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* first = nullptr;
  Lookup lookup;
  lookup.status =
      getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &first);
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    Address& address = lookup.addresses.emplace_back();
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
    address.length = entry->ai_addrlen;
  }
  if (first != nullptr) freeaddrinfo(first);
  return lookup;
}

kj::Promise<std::vector<Address>> await_lookup(EventLoop& loop, std::future<Lookup> pending) {
  if (pending.wait_for(1ms) != std::future_status::ready) {
    return loop.after(5ms).then([&loop, pending = std::move(pending)]() mutable {
      return await_lookup(loop, std::move(pending));
    });
  }
  Lookup lookup = pending.get();
  if (lookup.status != 0) return disconnected(lowercase(gai_strerror(lookup.status)));
  return std::move(lookup.addresses);
}

}  // namespace

Socket::Socket(EventLoop& loop, Descriptor descriptor)
    : descriptor_(std::move(descriptor)),
      poll_(make_handle(uv_poll_init_socket, loop.uv(), this, descriptor_.get())) {}

ssize_t Socket::send(std::string_view bytes) const {
  return ::send(number(), bytes.data(), bytes.size(), kSendFlags);
}

kj::Promise<void> Socket::await(int event, Waiter& waiter) {
  auto pair = kj::newPromiseAndFulfiller<void>();
  waiter = kj::mv(pair.fulfiller);
  watch(watched_ | event);
  return kj::mv(pair.promise);
}

void Socket::watch(int events) {
  if (events == watched_) return;
  watched_ = events;
  uv_poll_start(poll_.get(), events, [](uv_poll_t* poll, int status, int ready) {
    static_cast<Socket*>(poll->data)->on_events(status, ready);
  });
}

void Socket::on_events(int status, int events) {
  if (status < 0) {
    // libuv has stopped watching. Both waiters learn the error from their next system call.
    watched_ = 0;
    events = UV_READABLE | UV_WRITABLE;
  }
  const auto wake = [](Waiter& waiter) {
    const bool waiting = waiter.get() != nullptr && waiter->isWaiting();
    if (waiting) waiter->fulfill();
    return waiting;
  };
  // A reader nearly always comes back, so reading stays watched until it has proved not to. That
  // saves two system calls a message.
  if ((events & UV_READABLE) != 0 && !wake(reader_)) watch(watched_ & ~UV_READABLE);
  if ((events & UV_WRITABLE) != 0) {
    wake(writer_);
    watch(watched_ & ~UV_WRITABLE);
  }
}

bool would_block(int error) { return error == EAGAIN || error == EINTR; }

Endpoint Address::endpoint() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(get(), length, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), static_cast<std::uint16_t>(parse_number(port.data()).value_or(0))};
}

kj::Promise<std::vector<Address>> resolve(EventLoop& loop, const Endpoint& endpoint) {
  // Not on libuv's thread pool, which a process joins as it exits, stuck lookups and all.
  std::packaged_task<Lookup()> task([endpoint] { return look_up(endpoint); });
  std::future<Lookup> pending = task.get_future();
  std::thread(std::move(task)).detach();
  return await_lookup(loop, std::move(pending));
}

std::string host_name() {
  std::array<char, UV_MAXHOSTNAMESIZE> name{};
  std::size_t size = name.size();
  check_uv(uv_os_gethostname(name.data(), &size), "find this host's name");
  return name.data();
}

Descriptor open_tcp_socket(const Address& address) {
  Descriptor socket(::socket(address.storage.ss_family, SOCK_STREAM, 0));
  if (socket) fcntl(socket.get(), F_SETFD, FD_CLOEXEC);
  return socket;
}

void tune_tcp_socket(const Descriptor& socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
#ifdef SO_NOSIGPIPE
  setsockopt(socket.get(), SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
#endif
}

kj::Promise<kj::Own<Socket>> connect(EventLoop& loop, const Address& address) {
  Descriptor descriptor = open_tcp_socket(address);
  if (!descriptor) return disconnected(describe_errno(errno));
  tune_tcp_socket(descriptor);
  auto socket = kj::heap<Socket>(loop, std::move(descriptor));
  if (::connect(socket->number(), address.get(), address.length) != 0 && errno != EINPROGRESS) {
    return disconnected(describe_errno(errno));
  }
  kj::Promise<void> settled = socket->writable();
  return settled.then([socket = kj::mv(socket)]() mutable -> kj::Promise<kj::Own<Socket>> {
    int error = 0;
    socklen_t length = sizeof error;
    getsockopt(socket->number(), SOL_SOCKET, SO_ERROR, &error, &length);
    if (error != 0) return disconnected(describe_errno(error));
    return kj::mv(socket);
  });
}

}  // namespace teletensor::net
