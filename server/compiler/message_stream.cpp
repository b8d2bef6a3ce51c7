#include "server/compiler/message_stream.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "shared/base/error.h"
#include "shared/ops/bytes.h"

namespace teletensor::server {
namespace {

constexpr std::size_t kSizeBytes = sizeof(std::uint64_t);
constexpr std::size_t kMaxParts = 256;
constexpr std::size_t kPieceBytes = std::size_t{256} << 10;

std::size_t transferred(ssize_t count) {
  if (count > 0) return count;
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw MessageStream::Closed();
}

}  // namespace

std::string encode_message(const Message& message) {
  ByteWriter out;
  for (const std::string& part : message) {
    out.put_fixed(std::uint64_t{part.size()});
    out.put_raw(part);
  }
  return std::string(out.view());
}

Message decode_message(std::string_view bytes) {
  Message message;
  for (ByteReader in(bytes); !in.done();) {
    if (message.size() == kMaxParts)
      throw Error(ErrorKind::kProtocol, "a compiler's message has too many parts");
    message.emplace_back(in.get_raw(in.get_fixed<std::uint64_t>()));
  }
  return message;
}

std::pair<Descriptor, Descriptor> make_stream_sockets() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Error(ErrorKind::kRuntime, "its compiler can't start: ", describe_errno(errno));
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

void MessageStream::post(const Message& message) {
  outgoing_ += encode_message({encode_message(message)});
}

std::optional<Message> MessageStream::exchange(std::chrono::milliseconds limit) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + limit;
  for (; limit.count() > 0;
       limit = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now())) {
    pollfd wanted{socket_.get(), short(outgoing_.empty() ? POLLIN : POLLOUT), 0};
    if (poll(&wanted, 1, int(limit.count())) <= 0) break;  // A signal is for the caller to heed.
    if (!outgoing_.empty()) {
      send_some();
    } else if (std::optional<Message> message = receive_some()) {
      return message;
    }
  }
  return std::nullopt;
}

bool MessageStream::is_closed() const {
  pollfd wanted{socket_.get(), POLLRDHUP, 0};
  return poll(&wanted, 1, 0) > 0;
}

void MessageStream::send_some() {
  sent_bytes_ += transferred(send(socket_.get(), outgoing_.data() + sent_bytes_,
                                  outgoing_.size() - sent_bytes_, MSG_DONTWAIT | MSG_NOSIGNAL));
  if (sent_bytes_ < outgoing_.size()) return;
  std::string().swap(outgoing_);
  sent_bytes_ = 0;
}

std::optional<Message> MessageStream::receive_some() {
  const auto whole_bytes = [this] {
    if (incoming_.size() < kSizeBytes) return kSizeBytes;
    const auto size_bytes = ByteReader(incoming_).get_fixed<std::uint64_t>();
    if (size_bytes <= kMaxMessageBytes) return std::size_t(kSizeBytes + size_bytes);
    throw Error(ErrorKind::kUnsupported, "the compiled graph takes ", format_bytes(size_bytes),
                ", over the limit of ", format_bytes(kMaxMessageBytes));
  };
  std::string piece(std::min(whole_bytes() - incoming_.size(), kPieceBytes), '\0');
  incoming_.append(piece, 0,
                   transferred(recv(socket_.get(), piece.data(), piece.size(), MSG_DONTWAIT)));
  if (incoming_.size() < whole_bytes()) return std::nullopt;
  const std::string whole = std::exchange(incoming_, {});
  return decode_message(std::string_view(whole).substr(kSizeBytes));
}

}  // namespace teletensor::server
