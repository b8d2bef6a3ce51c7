// A Channel carries Cap'n Proto messages between the processes of one server, one to a packet on a
// Unix socket. A packet can carry a descriptor, which is how a client's socket reaches its worker.
#pragma once

#include <capnp/message.h>
#include <capnp/serialize.h>

#include <memory>
#include <optional>

#include "shared/net/socket.h"

namespace teletensor::server {

class Packet {
 public:
  Packet(kj::Array<capnp::word> words, std::size_t count, Descriptor attached)
      : words_(kj::mv(words)),
        reader_(kj::heap<capnp::FlatArrayMessageReader>(words_.slice(0, count))),
        attached_(std::move(attached)) {}

  template <class Message>
  typename Message::Reader get() {
    return reader_->getRoot<Message>();
  }

  Descriptor take_descriptor() { return std::move(attached_); }

 private:
  kj::Array<capnp::word> words_;
  kj::Own<capnp::FlatArrayMessageReader> reader_;
  Descriptor attached_;
};

// These take any SOCK_SEQPACKET socket, and never wait. The second gives nothing if no packet is
// there, and throws kj::Exception once the other end has closed.
bool send_words(int socket, kj::ArrayPtr<const capnp::word> words, int descriptor);
std::optional<Packet> take_packet(int socket);

template <class Message, class Fill>
bool send_packet(int socket, const Fill& fill, int descriptor = -1) {
  capnp::MallocMessageBuilder message;
  fill(message.initRoot<Message>());
  return send_words(socket, capnp::messageToFlatArray(message), descriptor);
}

// As `take_packet`, for a thread that has no event loop. It waits for at most that long.
std::optional<Packet> await_packet(int socket, std::chrono::milliseconds limit);

class Channel {
 public:
  // `socket` is a connected SOCK_SEQPACKET socket.
  Channel(net::EventLoop& loop, Descriptor socket) : socket_(loop, std::move(socket)) {}

  // Sends the message that `fill` builds. It never waits: if the other end is gone, or so stuck
  // that the kernel's queue is full, the message is dropped and the result is false. Any thread may
  // call it.
  template <class Message, class Fill>
  bool send(Fill fill, int descriptor = -1) {
    return send_packet<Message>(socket_.number(), fill, descriptor);
  }

  // Fails when the other end closes.
  kj::Promise<Packet> receive();

 private:
  net::Socket socket_;
};

}  // namespace teletensor::server
