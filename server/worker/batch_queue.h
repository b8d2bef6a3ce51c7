// This serves the schema's `Session` interface. It checks each batch against the sequence and the
// credit, has the executor run it once, and keeps its receipt until the client has that. Lives on
// the network thread.
#pragma once

#include <functional>

#include "schema/parked.capnp.h"
#include "server/worker/batch_job.h"
#include "server/worker/executor.h"
#include "server/worker/outbox.h"
#include "server/worker/read_buffers.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {

class BatchQueue {
 public:
  struct Hooks {
    std::function<void(const std::string& reason)> end;
    std::function<void()> close;
    // Says whether the session can be detached just now.
    std::function<bool(std::uint64_t replays)> detach;
    // Runs the function on the network thread. It is called on the executor's.
    std::function<void(std::function<void()>)> post;
  };

  // The cache may be null.
  BatchQueue(net::EventLoop& loop, Interpreter& interpreter, Executor& executor, Outbox& outbox,
             CacheFile* cache, Hooks hooks);
  ~BatchQueue();

  // The capability for a new connection, whose client has the receipts up to that batch. Earlier
  // ones stop working.
  wire::Session::Client connect(net::RpcConnection& client, std::uint64_t acknowledged);
  void disconnect();
  void acknowledge(std::uint64_t number);
  // No further batch runs.
  void stop() { stopped_ = true; }

  // The executor runs no further batch, and stops a replay between two passes. Once it is at rest
  // the queue may be written, and then go on.
  void pause() { interpreter_.set_paused(true); }
  void go_on();
  // With no client to send them again, it needs all the batches that have not run.
  void write(wire::ParkedSession::Builder out, bool has_client) const;
  // Comes first in a worker that wakes a session, and `go_on` then starts its batches.
  void restore(wire::ParkedSession::Reader in);

  bool is_stopped() const { return stopped_; }
  std::uint64_t received() const { return received_; }
  bool is_busy() const;

 private:
  class Server;
  using Job = BatchJob;
  using Call = BatchJob::Call;

  kj::Promise<void> submit(Submission context);
  void admit(std::unique_ptr<Job> job);

  void start_jobs();
  kj::Promise<void> start_jobs_as_replies_leave();
  void run(Job& job);
  bool fetch_chunk(const Job& job);
  void wait(Job& job);
  void answer_jobs();
  void finish(Job& job);
  void refuse(const std::string& why);

  net::EventLoop& loop_;
  Interpreter& interpreter_;
  Executor& executor_;
  Outbox& outbox_;
  CacheFile* cache_;
  Hooks hooks_;

  net::RpcConnection* client_ = nullptr;
  std::uint64_t connections_ = 0;
  // On this connection.
  std::uint64_t submitted_ = 0;
  net::Decompressor decompressor_;
  kj::Promise<void> watching_replies_ = nullptr;

  std::deque<std::unique_ptr<Job>> jobs_;  // Those that are not acknowledged.
  std::uint64_t received_ = 0;
  std::uint64_t started_ = 0;
  std::deque<Job*> unanswered_;  // They have run, but the devices may still be at the first one.
  bool watching_devices_ = false;
  std::uint64_t queued_bytes_ = 0;
  std::uint64_t reading_bytes_ = 0;  // What the running jobs will reply with.
  ReadBuffers reads_;
  std::string chunk_;  // The executor's, for a batch's cached data.
  std::atomic<bool> stopped_ = false;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
