// TlsRecords is what TLS 1.3 does after its handshake: it carries data, changes keys, and ends. It
// stands in for SSL_write and SSL_read, which copy each byte into a buffer of OpenSSL's and out
// again. Here the cipher reads and writes the caller's memory. The records are the standard ones,
// so the peer may be any TLS 1.3. It does no I/O.
#pragma once

#include <string>

#include "shared/net/traffic_key.h"

namespace teletensor::net {

class TlsRecords {
 public:
  // The most that `seal` or `seal_end` adds: a record's overhead, and a change of keys before it.
  static constexpr std::size_t kMaxAddedBytes = (2 * kRecordOverheadBytes) + 5;

  // The secrets are the handshake's first for application data, and must have protected no record.
  TlsRecords(const SSL_CIPHER* suite, bool is_client, std::string_view own_secret,
             std::string_view peers_secret);

  // These return the end of what they write. The data is at most kMaxContentBytes.
  char* seal(std::string_view data, char* out);
  char* seal_end(char* out);

  // The data in the next record, which may have none. It is at the start of `into` if the record
  // fits there, and else within the record. If this throws, the connection must be given up.
  std::string_view open(std::span<char> record, std::span<char> into);
  // Whether the peer has said that it will send no more.
  bool has_ended() const { return has_ended_; }

 private:
  void take_alert(std::string_view alert);
  void take_messages(std::string_view bytes);

  TrafficKey sealing_;
  TrafficKey opening_;
  bool is_client_;
  bool owes_update_ = false;
  bool has_ended_ = false;
  std::string message_;  // The start of a handshake message that goes on in the next record.
};

}  // namespace teletensor::net
