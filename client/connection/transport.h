// A Transport carries a Stream's batches to its server and the receipts back, over one connection
// after another. It has an event loop of its own, and belongs to the thread that made it.
#pragma once

#include "client/connection/handshake.h"
#include "client/connection/pacing.h"
#include "client/connection/stream.h"
#include "shared/net/compression.h"
#include "shared/net/silence_timer.h"

namespace teletensor::client {

class Transport {
 public:
  Transport(Stream& stream, const net::Link& link, ConnectionOptions options,
            std::shared_ptr<net::Traffic> traffic);
  ~Transport();

  Welcome attach();
  // Returns when the stream has ended, from either side.
  void carry();

 private:
  class Listener;

  kj::Promise<void> until_ended();
  void send_batches();
  void send(const Batch& batch);
  kj::Promise<void> tick();

  void use(kj::Own<net::RpcConnection> rpc, wire::Session::Client session);
  void drop_connection();
  bool wants_connection() const;
  bool is_at_rest() const { return parked_ && !connected_ && !stream_.needs_server(); }
  std::chrono::seconds patience() const { return parked_ ? park_time_ : linger_; }
  void resume();
  void note_refusal(const Refused& refusal);
  void note_parked(const std::string& obstacle);
  void detach_if_due();
  void say_farewell();

  kj::Promise<void> watch_silence();
  void count_silence();
  void report_trouble();
  void report_recovery();
  void lose(std::string_view how);

  Stream& stream_;
  const net::Link& link_;
  ConnectionOptions options_;
  std::shared_ptr<net::Traffic> traffic_;
  net::EventLoop loop_;
  net::Notifier woken_{loop_};
  Pass pass_;
  std::string id_;
  std::chrono::seconds linger_{};
  std::chrono::seconds park_time_{};
  bool parked_ = false;  // As far as is known, since the last connection.
  std::string told_obstacle_;
  bool is_detaching_ = false;  // A call of `detach` is under way.
  // By the wall clock, which goes on while a laptop sleeps.
  std::chrono::system_clock::time_point last_heard_ = std::chrono::system_clock::now();
  bool was_long_away_ = false;
  bool gone_ = false;  // The server has no such session any more.
  // Every attempt to come back has been refused since then.
  std::optional<std::chrono::steady_clock::time_point> refused_since_;

  kj::Own<net::RpcConnection> rpc_;
  wire::Session::Client session_ = nullptr;
  bool connected_ = false;
  std::uint64_t server_has_ = 0;  // The last batch that had reached it when this connection began.
  // On this connection.
  Pacing pacing_;
  net::Compressor compressor_;
  kj::Own<net::Tasks> calls_ = kj::heap<net::Tasks>();

  net::SilenceTimer timer_;
  bool trouble_reported_ = false;
  net::AsyncSignal troubled_;
  bool ticking_ = false;
  kj::ForkedPromise<void> ended_ = nullptr;
  kj::Own<net::Tasks> tasks_ = kj::heap<net::Tasks>();
};

}  // namespace teletensor::client
