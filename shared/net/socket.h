// A Socket is a non-blocking socket on an EventLoop. It says when to try reading or writing; the
// caller does the I/O, straight from and into its own buffers.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <string_view>
#include <vector>

#include "shared/base/descriptor.h"
#include "shared/net/endpoint.h"
#include "shared/net/event_loop.h"

namespace teletensor::net {

class Socket {
 public:
  Socket(EventLoop& loop, Descriptor descriptor);

  int number() const { return descriptor_.get(); }

  kj::Promise<void> readable() { return await(UV_READABLE, reader_); }
  kj::Promise<void> writable() { return await(UV_WRITABLE, writer_); }

  // As send(2), but never raises SIGPIPE.
  ssize_t send(std::string_view bytes) const;

 private:
  using Waiter = kj::Own<kj::PromiseFulfiller<void>>;

  kj::Promise<void> await(int event, Waiter& waiter);
  void watch(int events);
  void on_events(int status, int events);

  Descriptor descriptor_;
  Waiter reader_;
  Waiter writer_;
  int watched_ = 0;
  OwnHandle<uv_poll_t> poll_;
};

// Whether an `errno` value only means "try again later".
bool would_block(int error);

struct Address {
  sockaddr_storage storage{};
  socklen_t length = 0;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  Endpoint endpoint() const;
};

kj::Promise<std::vector<Address>> resolve(EventLoop& loop, const Endpoint& endpoint);

// This machine's.
std::string host_name();

// A TCP socket that programs started later don't inherit.
Descriptor open_tcp_socket(const Address& address);

// Sends small messages at once, and keeps a closed peer from raising SIGPIPE.
void tune_tcp_socket(const Descriptor& socket);

kj::Promise<kj::Own<Socket>> connect(EventLoop& loop, const Address& address);

}  // namespace teletensor::net
