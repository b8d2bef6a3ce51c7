// A PeerLink is one group's link between this worker and another: a TLS connection that each has
// dialled, and the frames on them, as the schema specifies them under "Groups". It lives on the
// cluster's thread.
#pragma once

#include <functional>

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
  bool is_up() const { return dialled_.stream && accepted_.stream; }
  bool awaits_connection() const { return !accepted_.stream; }

  // Takes the connection that the other worker has dialled, and welcomes it.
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
    std::string backlog;  // What was sent before there was a stream.
    bool flushing = false;
    bool broken = false;
    Prefix prefix;
    std::vector<char> payload;
  };

  kj::Promise<void> dial(std::chrono::milliseconds pause);
  kj::Promise<bool> shake_hands(Descriptor socket);
  void open(Connection& connection, kj::Own<net::TlsStream> stream);
  kj::Promise<void> read(Connection& connection);
  void queue(Connection& connection, std::string_view bytes);
  void flush(Connection& connection);
  void lose(std::string_view how);

  PeerNetwork& network_;
  Listener& listener_;
  const collective::Roster& roster_;
  const collective::Entry& peer_;
  std::chrono::milliseconds silence_limit_;
  Connection dialled_;
  Connection accepted_;
  bool lost_ = false;
  mutable bool was_full_ = false;
  std::chrono::milliseconds age_{};
  std::chrono::milliseconds since_heartbeat_{};
  net::SilenceTimer timer_;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
