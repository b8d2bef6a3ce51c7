// An Attachment is one client's hold on a Session: its sequence of batches, and the heartbeats by
// which each side knows that the other is there. It outlives any one connection, so that a client
// can resume. It lives on the network thread.
#pragma once

#include "server/worker/batch_queue.h"
#include "server/worker/session.h"
#include "shared/net/silence_timer.h"

namespace teletensor::server {

// A client has this long from its ticket to attach.
inline constexpr std::chrono::seconds kAttachTime(30);

class Attachment {
 public:
  Attachment(net::EventLoop& loop, Session& session, Outbox& outbox, BatchQueue::Hooks hooks);

  // These serve the schema's calls of the same names, on that connection.
  void attach(net::RpcConnection& client, wire::Listener::Client listener,
              wire::Entrance::AttachResults::Builder results);
  void resume(net::RpcConnection& client, wire::Entrance::ResumeParams::Reader request,
              wire::Entrance::ResumeResults::Builder results);
  void lose_connection();
  // No further batch runs.
  void stop() { batches_.stop(); }

  // `replays` is as in the schema's `detach`.
  void detach(std::uint64_t replays) { replays_ = replays; }
  const std::optional<std::uint64_t>& detached_replays() const { return replays_; }

  // For parking, and for waking.
  BatchQueue& batches() { return batches_; }
  void write(wire::ParkedSession::Builder out) const;
  void restore(wire::ParkedSession::Reader in);

  bool is_connected() const;
  std::chrono::seconds absence() const {
    return std::chrono::floor<std::chrono::seconds>(timer_.silence());
  }
  // Whether no batch is running, and none has come since the last tick unless the client has gone.
  bool is_at_rest() const;
  // Whether a batch has come since the last call, or one is still running.
  bool has_worked();
  // Counts the client's silence and sends a heartbeat. Returns why the client must be given up, if
  // it must.
  std::optional<std::string> tick(std::chrono::seconds elapsed);

 private:
  wire::Session::Client connect(net::RpcConnection& client, wire::Listener::Client listener,
                                std::uint64_t acknowledged);
  template <class Builder>
  void write_news(Builder& out);
  void send_heartbeat();

  net::EventLoop& loop_;
  Session& session_;
  Outbox& outbox_;
  BatchQueue batches_;
  net::RpcConnection* client_ = nullptr;
  net::SilenceTimer timer_;
  bool client_knows_ = false;  // That it has a session, and so can come back to it.
  std::uint64_t counted_batches_ = 0;
  std::optional<std::uint64_t> replays_;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
