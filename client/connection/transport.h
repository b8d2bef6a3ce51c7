// Carries a Stream's batches to its server and the receipts back, and watches the link. It has an
// event loop of its own, and belongs to the thread that made it.
#pragma once

#include "client/connection/handshake.h"
#include "client/connection/stream.h"

namespace teletensor::client {

class Transport {
 public:
  Transport(Stream& stream, net::Endpoint server);
  ~Transport();

  Welcome attach(const net::Link& link, bool native_backend,
                 const std::shared_ptr<net::Traffic>& traffic);

  // Hears when a silence begins, and gets nothing when it ends.
  using OnSilence = std::function<void(const std::optional<Error>&)>;

  // Returns when the stream has ended, from either side.
  void carry(std::chrono::milliseconds silence_limit, OnSilence on_silence);

 private:
  class Listener;

  kj::Promise<void> until_ended();
  void send_batches();
  void send(const Batch& batch);
  kj::Promise<void> tick();
  kj::Promise<void> watch_silence(std::chrono::milliseconds limit, std::uint64_t heard_bytes,
                                  std::chrono::milliseconds silence);
  void lose(std::string_view how);

  Stream& stream_;
  net::Endpoint server_;
  net::EventLoop loop_;
  net::Notifier woken_{loop_};
  kj::Own<net::RpcConnection> rpc_;
  wire::Session::Client session_ = nullptr;
  bool ticking_ = false;
  OnSilence on_silence_;
  kj::Own<net::Tasks> tasks_ = kj::heap<net::Tasks>();
};

}  // namespace teletensor::client
