// The schema's `Session`: it checks each batch against the sequence and the credit, has the
// executor run it, and writes its receipt. Lives on the network thread.
#pragma once

#include <functional>

#include "schema/teletensor.capnp.h"
#include "server/worker/executor.h"
#include "server/worker/interpreter.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {

class Session final : public wire::Session::Server {
 public:
  using End = std::function<void(const std::string& reason)>;

  Session(Interpreter& interpreter, Executor& executor, net::RpcConnection& client, End end);
  ~Session() noexcept(false);

 protected:
  kj::Promise<void> submit(SubmitContext context) override;
  kj::Promise<void> close(CloseContext context) override;

 private:
  struct Job;

  void admit(Job& job);
  void start_jobs();
  kj::Promise<void> start_jobs_as_replies_leave();
  void run(Job& job);
  void finish(Job& job);
  void refuse(const std::string& why);

  Interpreter& interpreter_;
  Executor& executor_;
  net::RpcConnection& client_;
  End end_;
  std::uint64_t last_number_ = 0;
  std::uint64_t queued_bytes_ = 0;
  std::deque<kj::Own<Job>> waiting_;
  std::uint64_t reading_bytes_ = 0;  // What the started jobs will reply with.
  std::atomic<bool> broken_ = false;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
