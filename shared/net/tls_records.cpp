#include "shared/net/tls_records.h"

#include "shared/base/error.h"

namespace teletensor::net {
namespace {

// RFC 8446 allows one AES-GCM key 2^24.5 records. A new key costs microseconds, so it comes far
// sooner.
constexpr std::uint64_t kRecordsPerKey = std::uint64_t{1} << 16;
constexpr std::size_t kMessageHeaderBytes = 4;
constexpr std::size_t kMaxMessageBytes = 16384;

constexpr std::array<char, 5> kKeyUpdate = {SSL3_MT_KEY_UPDATE, 0, 0, 1,
                                            SSL_KEY_UPDATE_NOT_REQUESTED};
constexpr std::array<char, 2> kCloseNotify = {SSL3_AL_WARNING, SSL_AD_CLOSE_NOTIFY};
static_assert(TlsRecords::kMaxAddedBytes >= (2 * kRecordOverheadBytes) + kKeyUpdate.size());

Error unexpected(const char* what) {
  return Error(ErrorKind::kProtocol, "the peer sent an unexpected TLS ", what);
}

}  // namespace

TlsRecords::TlsRecords(const SSL_CIPHER* suite, bool is_client, std::string_view own_secret,
                       std::string_view peers_secret)
    : sealing_(suite, own_secret), opening_(suite, peers_secret), is_client_(is_client) {}

char* TlsRecords::seal(std::string_view data, char* out) {
  // However often the peer asks, one update before the next data answers it.
  if (owes_update_ || sealing_.records() + 1 >= kRecordsPerKey) {
    out = sealing_.seal({RecordType::kHandshake, {kKeyUpdate.data(), kKeyUpdate.size()}}, out);
    sealing_.update();
    owes_update_ = false;
  }
  return sealing_.seal({RecordType::kData, data}, out);
}

char* TlsRecords::seal_end(char* out) {
  return sealing_.seal({RecordType::kAlert, {kCloseNotify.data(), kCloseNotify.size()}}, out);
}

std::string_view TlsRecords::open(std::span<char> record, std::span<char> into) {
  const auto [type, bytes] = opening_.open(record, into);
  if (type == RecordType::kData && message_.empty()) return bytes;
  if (type == RecordType::kAlert && message_.empty() && bytes.size() == 2) {
    take_alert(bytes);
  } else if (type == RecordType::kHandshake && !bytes.empty()) {
    take_messages(bytes);
  } else {
    throw unexpected("record");
  }
  return {};
}

// In TLS 1.3 an alert's level means nothing.
void TlsRecords::take_alert(std::string_view alert) {
  const auto description = static_cast<unsigned char>(alert[1]);
  if (description == SSL_AD_CLOSE_NOTIFY) {
    has_ended_ = true;
  } else if (description != SSL_AD_USER_CANCELLED) {
    throw Error(ErrorKind::kProtocol,
                "the peer gave up on TLS: ", SSL_alert_desc_string_long(description));
  }
}

// Only two kinds may come, since we never offer to present a certificate later. A ticket is of no
// use, since we resume no TLS session.
void TlsRecords::take_messages(std::string_view bytes) {
  message_ += bytes;
  std::string_view rest = message_;
  while (rest.size() >= kMessageHeaderBytes) {
    const auto byte = [&](std::size_t i) -> std::size_t { return std::uint8_t(rest[i]); };
    const std::size_t size = kMessageHeaderBytes + (byte(1) << 16) + (byte(2) << 8) + byte(3);
    const bool is_update = byte(0) == SSL3_MT_KEY_UPDATE && size == kKeyUpdate.size();
    const bool is_ticket = byte(0) == SSL3_MT_NEWSESSION_TICKET && is_client_;
    if ((!is_update && !is_ticket) || size > kMaxMessageBytes) throw unexpected("message");
    if (rest.size() < size) break;
    if (is_update) {
      // Nothing may follow it under the old key.
      if (rest.size() > size || byte(4) > SSL_KEY_UPDATE_REQUESTED) throw unexpected("message");
      owes_update_ |= byte(4) == SSL_KEY_UPDATE_REQUESTED;
      opening_.update();
    }
    rest.remove_prefix(size);
  }
  message_.erase(0, message_.size() - rest.size());
}

}  // namespace teletensor::net
