#include "server/ipc/channel.h"

#include <poll.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace teletensor::server {
namespace {

constexpr std::size_t kMaxPacketBytes = std::size_t{128} << 10;

// A packet's bytes, with room for one descriptor.
struct Envelope {
  Envelope(const void* bytes, std::size_t size) : content{const_cast<void*>(bytes), size} {
    header.msg_iov = &content;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec content;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

bool send_words(int socket, kj::ArrayPtr<const capnp::word> words, int descriptor) {
  Envelope envelope(words.begin(), words.asBytes().size());
  if (descriptor >= 0) {
    cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  } else {
    envelope.header.msg_controllen = 0;
  }
  return sendmsg(socket, &envelope.header, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

std::optional<Packet> take_packet(int socket) {
  auto words = kj::heapArray<capnp::word>(kMaxPacketBytes / sizeof(capnp::word));
  Envelope envelope(words.begin(), kMaxPacketBytes);
  const ssize_t size = recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  // A peer that closed with our packets unread shows as one reset, ahead of its own last packets.
  if (size < 0 && (net::would_block(errno) || errno == ECONNRESET)) return std::nullopt;
  if (size <= 0) kj::throwFatalException(net::disconnected("the other process closed the channel"));

  int descriptor = -1;
  const cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    // Alignment leaves room for a second one, which nobody should have sent.
    if (rights->cmsg_len > CMSG_LEN(sizeof descriptor)) {
      int extra = -1;
      std::memcpy(&extra, CMSG_DATA(rights) + sizeof descriptor, sizeof extra);
      ::close(extra);
    }
  }
  return Packet(kj::mv(words), size / sizeof(capnp::word), Descriptor(descriptor));
}

std::optional<Packet> await_packet(int socket, std::chrono::milliseconds limit) {
  pollfd wanted{socket, POLLIN, 0};
  return poll(&wanted, 1, int(limit.count())) > 0 ? take_packet(socket) : std::nullopt;
}

kj::Promise<Packet> Channel::receive() {
  return socket_.readable().then([this]() -> kj::Promise<Packet> {
    std::optional<Packet> packet = take_packet(socket_.number());
    if (!packet) return receive();
    return std::move(*packet);
  });
}

}  // namespace teletensor::server
