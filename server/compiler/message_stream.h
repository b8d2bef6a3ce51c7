// A MessageStream carries lists of byte strings on a stream socket, among a worker, its compiler
// and the helper. Those threads have no event loop, and one end is in Python. A message is its size
// and then its parts, each after its own size. A size is 8 bytes, the lowest first.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "shared/base/descriptor.h"

namespace teletensor::server {

using Message = std::vector<std::string>;

inline constexpr std::size_t kMaxMessageBytes = std::size_t{128} << 20;

// Without the leading size. Decoding throws unless the bytes are a message.
std::string encode_message(const Message& message);
Message decode_message(std::string_view bytes);

// Two connected ends.
std::pair<Descriptor, Descriptor> make_stream_sockets();

class MessageStream {
 public:
  // What `exchange` throws once the other end has closed.
  struct Closed : std::exception {
    const char* what() const noexcept override { return "the other process has gone"; }
  };

  explicit MessageStream(Descriptor socket) : socket_(std::move(socket)) {}

  // The message leaves during later calls of `exchange`.
  void post(const Message& message);
  // Sends and receives until a message has come, or for that long. Nothing is received before all
  // has been sent, so at most one message waits each way.
  std::optional<Message> exchange(std::chrono::milliseconds limit);
  bool is_closed() const;

 private:
  void send_some();
  std::optional<Message> receive_some();

  Descriptor socket_;
  std::string outgoing_;
  std::size_t sent_bytes_ = 0;
  std::string incoming_;
};

}  // namespace teletensor::server
