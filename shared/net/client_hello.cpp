#include "shared/net/client_hello.h"

#include <algorithm>

namespace teletensor::net {
namespace {

// The layout is in RFC 8446, sections 4.1.2 and 5.1, and RFC 6066, section 3.
constexpr std::size_t kHeaderBytes = 5;
constexpr std::size_t kMaxRecordBytes = 16384;
constexpr char kHandshakeRecord = 22;
constexpr std::size_t kClientHello = 1;

// Reads big-endian fields. Past the end there are only zeros and empty vectors.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken.size() == count ? taken : std::string_view();
  }

  std::size_t number(std::size_t width) {
    std::size_t value = 0;
    for (const char byte : take(width)) value = (value << 8) | static_cast<unsigned char>(byte);
    return value;
  }

  Fields vector(std::size_t length_width) { return Fields(take(number(length_width))); }

 private:
  std::string_view rest_;
};

}  // namespace

std::size_t missing_hello_bytes(std::string_view received) {
  if (!received.empty() && received.front() != kHandshakeRecord) return 0;
  if (received.size() < kHeaderBytes) return kHeaderBytes - received.size();
  const std::size_t entire =
      kHeaderBytes + std::min(Fields(received.substr(3)).number(2), kMaxRecordBytes);
  return entire - std::min(entire, received.size());
}

std::string server_name_in(std::string_view record) {
  if (!record.starts_with(kHandshakeRecord)) return {};
  Fields message(record);
  message.take(kHeaderBytes);
  if (message.number(1) != kClientHello) return {};
  Fields hello = message.vector(3);
  hello.take(2 + 32);  // Version and random.
  hello.vector(1);     // Session id.
  hello.vector(2);     // Cipher suites.
  hello.vector(1);     // Compression methods.
  for (Fields extensions = hello.vector(2); !extensions.rest().empty();) {
    const std::size_t type = extensions.number(2);
    Fields body = extensions.vector(2);
    if (type != 0) continue;
    Fields names = body.vector(2);
    if (names.number(1) == 0) return std::string(names.vector(2).rest());
  }
  return {};
}

}  // namespace teletensor::net
