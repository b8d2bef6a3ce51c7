// Peers send each other frames through a Fabric, which is all that collectives need from a network.
// The schema specifies these messages, under "Groups".
#pragma once

#include <string_view>

#include "shared/collective/roster.h"

namespace teletensor::collective {

// Calls match by their order within a queue. The calls of the whole group have one queue, and sends
// have one for each sender, receiver and tag.
enum class QueueKind : std::uint8_t { kGroup, kSending, kReceiving };

// As it crosses the wire.
struct Header {
  enum class Kind : std::uint8_t {
    kDeclaration,
    kChunk,
    kGrant,
    kFailure,
    kFarewell,
    kFarewellHeard,
    kHeartbeat,  // Between the ends of a link, and not for a peer.
    kInvitation,
    kJoined,
  };

  Kind kind = Kind::kHeartbeat;
  QueueKind queue = QueueKind::kGroup;  // As the sender sees it.
  std::uint16_t from = 0;
  std::uint16_t to = 0;
  std::uint16_t piece = 0;
  std::uint32_t tag = 0;
  std::uint32_t wave = 0;
};
static_assert(sizeof(Header) == 16);

inline constexpr std::size_t kMaxPayloadBytes = std::size_t{256} << 10;

// Delivers one peer's messages to another in order. It never calls back from within `send`.
class Fabric {
 public:
  virtual ~Fabric() = default;

  // The payload is not needed after the call. It must arrive aligned for any dtype.
  virtual void send(const Header& header, std::string_view payload) = 0;
  // Chunks are sent only while there is room. Once there is again, the fabric's owner resumes.
  virtual bool has_room(Rank to) = 0;
};

}  // namespace teletensor::collective
