// A PeerLink is one group's link between this worker and another: a TLS connection that each has
// dialled, and the frames on them, as the schema specifies them under "Groups". Each worker mends
// the connection that it dialled, and sends again what the other has missed. It lives on the
// cluster's thread.
#pragma once

#include <functional>

#include "server/cluster/kept_frames.h"
#include "shared/collective/fabric.h"
#include "shared/net/silence_timer.h"
#include "shared/net/tls_stream.h"

namespace teletensor::server {

// What a worker needs to make links.
class PeerNetwork {
 public:
  virtual ~PeerNetwork() = default;

  virtual net::EventLoop& loop() = 0;
  // Presents this worker's key.
  virtual const net::TlsContext& tls() = 0;

  // A socket, or a refusal that completes a sentence about the peer, or neither: try again.
  struct Dialled {
    Descriptor socket;
    std::string refusal;
  };
  virtual kj::Promise<Dialled> dial(const collective::Entry& peer) = 0;
};

inline constexpr char kWelcome = 1;
inline constexpr char kNotYet = 0;
inline constexpr char kWelcomeBack = 2;
// How a refusal starts if a later attempt may do better.
inline constexpr std::string_view kUnreachable = "can't be reached";

class PeerLink {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_frame(PeerLink& link, const collective::Header& header,
                          std::string_view payload) = 0;
    // It has come up, or has room again.
    virtual void on_change() = 0;
    // Called once. `how` completes a sentence about the peer.
    virtual void on_loss(PeerLink& link, std::string_view how) = 0;
  };

  // Starts to dial. `peer` is any of the other worker's entries in the roster.
  PeerLink(PeerNetwork& network, Listener& listener, const collective::Roster& roster,
           const collective::Entry& peer);

  const std::string& pin() const { return peer_.pin; }
  // It stays so while a connection is being mended.
  bool is_up() const { return dialled_.has_opened && accepted_.has_opened; }
  bool takes_connection() const { return !accepted_.has_opened || (can_resume_ && !lost_); }

  // Takes the connection that the other worker has dialled, in place of any other, and welcomes it.
  void adopt(kj::Own<net::TlsStream> stream);

  // Frames wait for `flush`, so that several share a packet.
  void send(const collective::Header& header, std::string_view payload);
  bool has_room() const;
  void flush();

  // Sends heartbeats, and watches for silence.
  void tick(std::chrono::milliseconds elapsed);

 private:
  struct Prefix {
    collective::Header header;
    std::uint64_t size_bytes = 0;
  };

  struct Connection {
    kj::Own<net::TlsStream> stream;
    bool has_opened = false;
    std::chrono::milliseconds age{};
    bool flushing = false;
    bool broken = false;
    Prefix prefix;
    std::vector<char> payload;
    kj::Own<net::Tasks> tasks;  // Its reads and writes.
  };

  kj::Promise<void> dial(std::chrono::milliseconds pause);
  kj::Promise<bool> shake_hands(Descriptor socket);
  void heed_refusal(const std::string& refusal);
  void send_again(kj::Own<net::TlsStream> stream, std::uint64_t received);
  void open(Connection& connection, kj::Own<net::TlsStream> stream);
  void note_drop(Connection& connection, const kj::Exception& error);
  void redial();
  kj::Promise<void> read(Connection& connection);
  void take_frame(const Connection& connection);
  void take_heartbeat(const collective::Header& header, std::string_view payload);
  void send_heartbeat();
  void stop_keeping_frames();
  static void queue(Connection& connection, std::string_view bytes);
  void flush(Connection& connection);
  void lose(std::string_view how);
  void lose_for_good();

  PeerNetwork& network_;
  Listener& listener_;
  const collective::Roster& roster_;
  const collective::Entry& peer_;
  std::chrono::milliseconds silence_limit_;
  Connection dialled_;
  Connection accepted_;
  // It is false for a worker of an older release, and for one of this server, whose socket can't
  // drop.
  bool can_resume_ = true;
  bool has_heard_ = false;
  KeptFrames kept_;
  std::string last_words_;  // Failures for the accepted connection, until there is one.
  std::uint64_t frames_received_ = 0;
  std::size_t untold_bytes_ = 0;  // Of those, since the last heartbeat.
  bool is_dialling_ = true;
  std::string drop_;  // Why the dialled connection broke, until it is mended.
  bool lost_ = false;
  mutable bool was_full_ = false;
  std::chrono::milliseconds age_{};
  std::chrono::milliseconds since_heartbeat_{};
  net::SilenceTimer timer_;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
